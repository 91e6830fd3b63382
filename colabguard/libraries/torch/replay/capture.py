"""Child process: save the failing step as scripts, from one op up to the whole cell.

Each is saved before it runs, as it may crash. The notebook then tries them, smallest first.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from colabguard.code import frames
from colabguard.libraries.torch import accelerators, compat
from colabguard.libraries.torch.replay.lines import current_line
from colabguard.libraries.torch.replay.scripts import Script, Unfit, alone
from colabguard.log import OptionalFeature
from colabguard.model.commands import NOT_FINITE, Replay
from colabguard.model.report import Frame

OP, MODULE, STEP, CELL = range(4)
_KEPT_CALLS = 6
_NO_CALLS = ("__get__", "__set__", "backward", "size", "dim", "__len__", "item", "__repr__", "__format__")
_FINITE = f'assert all(t.isfinite().all() for t in {{}}), "{NOT_FINITE}"'


class Capture(TorchFunctionMode):
    """Saves the calls on the failing line, the failing pass and the cell, each as a script."""

    def __init__(self, replay: Replay, namespace: dict[str, Any]) -> None:
        super().__init__()
        self._replay = replay
        self._namespace = namespace
        self._folder = Path(replay.folder)
        self._serials = itertools.count(1)
        self._saved: dict[int, list[Path]] = {}

    @contextlib.contextmanager
    def _script(self, level: int, what: str) -> Iterator[tuple[Script, list[str]]]:
        script = Script(self._namespace, self._replay.secrets)
        body = list[str]()
        serial = next(self._serials)
        folder = self._folder / f"{level}-{serial:08d}"
        # If this level fails, the next may do.
        with (
            OptionalFeature(f"No script could be made of {what}"),
            contextlib.suppress(Unfit),
            compat.without_function_modes(),
        ):
            yield script, body
            script.write(folder, body, what)
            kept = self._saved.setdefault(level, [])
            kept.append(folder)
            # In forward, the last call is the one that failed. In backward, any may be.
            if len(kept) > (_KEPT_CALLS if level < STEP else 2):
                shutil.rmtree(kept.pop(_KEPT_CALLS // 2 if level < STEP else 0))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = resolve_name(function)
        if name and not name.endswith(_NO_CALLS) and _is_on(self._replay.at[-1:]):
            with self._script(OP, f"one call of {name}") as (script, body):
                script.writes_in_place = name.endswith("_") and not name.endswith("__")
                body += self._call(script, name, args, kwargs, [])
        return function(*args, **kwargs)

    def module(self, module: Any, args: Any, kwargs: Any) -> None:
        if _is_on(self._replay.at):
            with self._script(MODULE, f"one call of {type(module).__name__}") as (script, body):
                name = script.argument(module, frames.users_frames())
                body += self._call(script, name, args, kwargs, [f"*{name}.buffers()"])

    def _call(self, script: Script, function: str, args: Any, kwargs: Any, state: list[str]) -> list[str]:
        scopes = frames.users_frames()
        words = [script.argument(value, scopes) for value in args]
        words += [f"{name}={script.argument(value, scopes)}" for name, value in kwargs.items()]
        lines = [f"out = {function}({', '.join(words)})"]
        for device in ("cpu", *accelerators.started()):
            if torch.is_autocast_enabled(device):
                lines = [
                    f"with torch.autocast({device!r}, {torch.get_autocast_dtype(device)}):",
                    *(f"    {line}" for line in lines),
                ]
        if self._replay.backward:
            lines += ["out = out[0] if isinstance(out, tuple) else out", "out.backward(torch.ones_like(out))"]
            state = [f"{name}.grad" for name in script.leaves]
        if self._replay.nonfinite:
            lines.append(
                _FINITE.format(f"[{', '.join(state if self._replay.backward else ['out', *state])}]")
            )
        return lines + [f"torch.{kind}.synchronize()" for kind in accelerators.started()]

    def step(self, node: ast.For | ast.While, item: Any) -> None:
        with self._script(STEP, "the failing pass of the loop") as (script, body):
            header = "for _ in [0]:"
            if isinstance(node, ast.For):
                batch = script.variable("batch", compat.tree_map(_alone_if_tensor, item))
                header = f"for {ast.unparse(node.target)} in [{batch}]:"
            self._program(script, body, header + "\n" + textwrap.indent(_unparse(node.body), "    "))

    def cell(self, program: str) -> None:
        with self._script(CELL, "the whole cell") as (script, body):
            self._program(script, body, ast.unparse(ast.parse(program)))

    def _program(self, script: Script, body: list[str], code: str) -> None:
        watched = self._replay.watched
        check = "\n" + _FINITE.format(watched) if self._replay.nonfinite else ""
        script.needs(code + check)
        script.data["random state"] = torch.get_rng_state()
        body += ["torch.set_rng_state(saved['random state'])", code + check]


def _alone_if_tensor(value: Any) -> Any:
    return alone(value) if isinstance(value, torch.Tensor) else value


def _is_on(places: list[Frame]) -> bool:
    if (line := current_line()) is None:
        return False
    if source := frames.sources.get(line.file):
        return any(
            (at.file, at.line) == (f"Cell [{source.cell}]", line.line + source.offset) for at in places
        )
    return any(at.line == line.line and line.file.endswith(at.file.removeprefix("~")) for at in places)


def _unparse(body: list[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, body))
