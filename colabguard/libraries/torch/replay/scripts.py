"""Child process: write a script that needs only torch, with the data and the definitions that it uses."""

from __future__ import annotations

import ast
import contextlib
import io
import json
import keyword
import pickle
import re
import shutil
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from colabguard.code import frames
from colabguard.code.names import bound_by, needs_of, parse
from colabguard.code.origins import is_importable
from colabguard.libraries.torch import accelerators, compat
from colabguard.libraries.torch.crossing.tensors import SPARSE_PARTS
from colabguard.log import log
from colabguard.transfer.namespace import SHELL_NAMES
from colabguard.transfer.pickling.writer import DUMP_ERRORS

LARGEST = 500 << 20
_RESERVED = {"torch", "saved", "out", "faulthandler", "Path"}


class Unfit(Exception):
    """Raised for something that cannot be put into a script."""


@contextlib.contextmanager
def _unfit_if_unpicklable() -> Iterator[None]:
    try:
        yield
    except DUMP_ERRORS as error:
        log.debug("a script's inputs cannot be pickled", exc_info=True)
        raise Unfit from error


class _Survey(pickle.Pickler):
    """A pickler that finds what some values would need from the notebook, and how large they are."""

    def __init__(self, secrets: list[str]) -> None:
        super().__init__(io.BytesIO())
        self._secrets = secrets
        self.definitions: dict[str, Any] = {}
        self.size = 0

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, str) and any(secret in obj for secret in self._secrets):
            raise Unfit
        if isinstance(obj, torch.Tensor) or type(obj).__name__ == "ndarray":
            self.size += obj.untyped_storage().nbytes() if getattr(obj, "layout", 0) is torch.strided else 0
            self.size += 0 if isinstance(obj, torch.Tensor) else obj.nbytes
            return 0
        if isinstance(obj, type | types.FunctionType):
            if obj.__module__ == "__main__":
                self.definitions[obj.__qualname__] = obj
                return 0
            if str(obj.__module__).startswith("colabguard"):
                raise Unfit
        return None


def alone(tensor: torch.Tensor) -> torch.Tensor:
    """Return a detached copy of a tensor. A view would take the whole dataset along."""
    return tensor.detach().clone()


class Script:
    """A script in the making: its imports, its definitions, and the data that it loads."""

    def __init__(self, namespace: dict[str, Any], secrets: list[str]) -> None:
        self._namespace = namespace
        self._secrets = secrets
        self.data: dict[str, Any] = {}
        self._imports: dict[str, None] = {}
        self._definitions: list[str] = []
        self._loads: list[str] = []
        self._names: set[str] = set()
        self.writes_in_place = False  # which autograd forbids on a leaf
        self.leaves: list[str] = []  # the tensors that get a gradient

    def argument(self, value: Any, scopes: list[types.FrameType]) -> str:
        """Return an expression for one argument of a call."""
        if isinstance(value, torch.Tensor):
            return self._tensor(self._fresh(frames.name_of(value, scopes) or "x"), value)
        if isinstance(value, list | tuple):
            items = [self.argument(item, scopes) for item in value]
            return (
                f"[{', '.join(items)}]"
                if isinstance(value, list)
                else f"({', '.join(items)}{',' * (len(items) == 1)})"
            )
        if isinstance(value, slice):
            return "slice" + self.argument((value.start, value.stop, value.step), scopes)
        if isinstance(value, float | torch.device) and not re.fullmatch(r"[-+.\de]+", str(value)):
            return f"float({str(value)!r})" if isinstance(value, float) else f"torch.device({str(value)!r})"
        if (
            value is None
            or value is ...
            or type(value) in (bool, int, float, torch.dtype, torch.layout, torch.memory_format)
        ):
            return repr(value)
        if type(value) is str and not any(secret in value for secret in self._secrets):
            return repr(value)
        return self.variable(
            self._fresh(frames.name_of(value, scopes) or type(value).__name__.lower()), value
        )

    def _fresh(self, wanted: str) -> str:
        name = wanted if wanted.isidentifier() and not keyword.iskeyword(wanted) else "x"
        count = 1
        while (found := name + (str(count) if count > 1 else "")) in self._names | _RESERVED:
            count += 1
        self._names.add(found)
        return found

    def _tensor(self, name: str, tensor: torch.Tensor) -> str:
        load = f"saved[{name!r}]"
        if tensor.layout is torch.strided:
            self.data[name] = alone(tensor)
        else:  # in parts: torch.load checks the indices, which may be the very fault
            kind = str(tensor.layout).removeprefix("torch.")
            parts = SPARSE_PARTS[tensor.layout]
            self.data[name] = [alone(getattr(tensor.detach(), part)()) for part in parts]
            load = f"torch.{kind}_tensor(*{load}, size={tuple(tensor.shape)})"
        if tensor.requires_grad:
            load += ".requires_grad_().clone()" if self.writes_in_place else ".requires_grad_()"
            self.leaves.append(name)
        self._loads.append(f"{name} = {load}")
        return name

    def variable(self, name: str, value: Any) -> str:
        self._names.add(name)
        if isinstance(value, types.ModuleType):
            if value.__name__.startswith("colabguard"):
                self._definitions.append(f"class {name}:\n    def step(**metrics):\n        pass")
            else:
                self._imports[
                    f"import {value.__name__}" + (f" as {name}" if name != value.__name__ else "")
                ] = None
        elif (
            isinstance(value, type | types.FunctionType)
            and value.__module__ == "__main__"
            and value.__name__ == name
        ):
            self._define(name)
        elif (
            isinstance(value, type | types.FunctionType)
            and is_importable(value)
            and value.__qualname__ == name
        ):
            self._imports[f"from {value.__module__} import {name}"] = None
        elif isinstance(value, str) and any(secret in value for secret in self._secrets):
            self._loads.append(f'{name} = "[hidden]"')
        else:
            plain = (
                type(value) is torch.Tensor
                and value.layout is torch.strided
                and not (value.requires_grad and value.is_leaf)
            )
            self.data[name] = alone(value) if plain else value
            self._loads.append(f"{name} = saved[{name!r}]")
        return name

    def needs(self, code: str) -> None:
        """Take along the notebook's variables that some code reads."""
        needs = needs_of(code)
        for name in sorted(needs.required | needs.optional):
            if name == "get_ipython":
                raise Unfit
            if name in self._names or name in SHELL_NAMES or name == "__name__":
                continue
            if name in self._namespace:
                self.variable(name, self._namespace[name])
            else:  # the child is not sent what only a `class` line or a decorator names
                self._copy_statement(name)

    def _define(self, name: str) -> None:
        if not self._copy_statement(name):
            raise Unfit

    def _copy_statement(self, name: str) -> bool:
        """Copy the notebook's latest import, definition or constant of a name. Return whether it has one."""
        cells = sorted(frames.sources.values(), key=lambda source: -(source.cell or 0))
        statements = (node for cell in cells for node in reversed(parse(cell.text).body))
        found = next(filter(None, (_statement_for(name, node) for node in statements)), None)
        if found is None:
            return False
        self._names.add(name)
        code = ast.unparse(found)
        if isinstance(found, ast.Import | ast.ImportFrom):
            self._imports[code] = None
        else:
            self.needs(code)
            self._definitions.append(code)
        return True

    def write(self, folder: Path, body: list[str], what: str) -> None:
        while True:
            survey = _Survey(self._secrets)
            with _unfit_if_unpicklable():
                survey.dump(self.data)
            # pickle looks them up by name, and the cell was sent only the names that it uses.
            for name, definition in survey.definitions.items():
                self._namespace.setdefault(name, definition)
            if not (missing := [name for name in survey.definitions if name not in self._names]):
                break
            self._define(missing[0])
        if survey.size > LARGEST:
            raise Unfit
        only_tensors = all(isinstance(leaf, torch.Tensor) for leaf in compat.tree_leaves(self.data))
        trust = "" if only_tensors else ", weights_only=False"
        load = f'saved = torch.load(Path(__file__).with_name("inputs.pt"){trust})'
        if provider := accelerators.provider():
            self._imports[f"import {provider}"] = None
        imports = [line for line in self._imports if line != "import torch"]
        head = "\n".join(["import faulthandler", "from pathlib import Path", "", "import torch", *imports])
        tail = "\n".join(["faulthandler.enable()", load, *self._loads, *body])
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with _unfit_if_unpicklable():
            torch.save(self.data, folder / "inputs.pt")
        joint = "\n\n\n" if self._definitions else "\n\n"
        (folder / "repro.py").write_text(
            joint.join([head, *self._definitions, tail]) + "\n", encoding="utf-8"
        )
        holds = [f"{name}: {_describe(value)}" for name, value in self.data.items()]
        (folder / "about.json").write_text(json.dumps({"what": what, "holds": holds}))


def _statement_for(name: str, node: ast.stmt) -> ast.stmt | None:
    """Return the part of a statement that binds the name, if it can stand in a script."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        node.names = [alias for alias in node.names if bound_by(alias) == name]
        return node if node.names else None
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
        return node if list(map(ast.unparse, node.targets)) == [name] else None
    return node if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name else None


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, list | tuple) and 0 < len(value) <= 4:
        return " and ".join(map(_describe, value))
    return type(value).__name__ + (" with its weights" if isinstance(value, torch.nn.Module) else "")
