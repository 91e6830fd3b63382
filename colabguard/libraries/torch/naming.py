"""Child process: the paths of modules and of their parameters, without running any of their code."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from colabguard.child import frames
from colabguard.child.scene.naming import name_of, names_around
from colabguard.libraries.torch import compat


def modules_in(root: Any, name: str) -> Iterator[tuple[str, Any]]:
    """It and all within it, nearest first."""
    pending, seen = [(name, root)], set[int]()
    for path, module in pending:
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield path, module
            pending += [(f"{path}.{key}", child) for key, child in compat.own_modules(module).items()]


def tensors_in(root: Any, name: str) -> Iterator[tuple[str, Any]]:
    for path, module in modules_in(root, name):
        for table in (compat.own_parameters(module), compat.own_buffers(module)):
            yield from ((f"{path}.{key}", tensor) for key, tensor in table.items() if tensor is not None)


def being_called(stack: list[FrameType]) -> list[tuple[str, Any]]:
    """The modules on a stack, each with its path."""
    called = [
        frames.variables_of(frame).get("self")
        for frame in stack
        if frame.f_code.co_name == compat.MODULE_CALL
    ]
    if not called:
        return []
    roots = [(name, value) for name, value in names_around(stack) if issubclass(type(value), torch.nn.Module)]
    paths: dict[int, str] = {}
    for name, root in [*roots, (name_of(called[0], stack) or type(called[0]).__name__, called[0])]:
        if id(root) not in paths:
            paths = {id(module): path for path, module in modules_in(root, name)} | paths
    return [(paths.get(id(module), type(module).__name__), module) for module in called]
