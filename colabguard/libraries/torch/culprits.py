"""Child process: find the value behind an indexing or loss error, and say it in the user's names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

from colabguard.child import frames

Named = dict[str, torch.Tensor]  # the failing call's tensors by parameter name, then the line's variables


def element(name: str, tensor: torch.Tensor, where: torch.Tensor) -> str:
    """`y[11] is 5`, for the first place at which `where` holds."""
    index = where.nonzero()[0].tolist()
    value = tensor[tuple(index)].item()
    text = "NaN" if value != value else f"{value:g}" if isinstance(value, float) else str(value)
    return f"{name}{index if index else ''} is {text}"


def explain(message: str, tensors: Named, scopes: list[FrameType]) -> str | None:
    def first(
        roles: Iterable[str], is_bad: Callable[[torch.Tensor], torch.Tensor], floating: bool = False
    ) -> str | None:
        for role in roles:
            tensor = tensors.get(role)
            if tensor is not None and tensor.is_floating_point() == floating and is_bad(tensor).any():
                name, tensor = _users_name(role, tensor, scopes)
                return element(name, tensor, is_bad(tensor))
        return None

    def size_of(roles: Iterable[str], dimension: int) -> int | None:
        found = next((tensors[role] for role in roles if role in tensors), None)
        return None if found is None else found.shape[min(dimension, found.dim() - 1)]

    def within(count: int | None, noun: str) -> str:
        return f", but there are {count} {noun} (0 to {count - 1})" if count else ""

    found, rest = None, ""
    if match := re.search(r"Target (-?\d+) is out of bounds", message):
        found = first(["target", *tensors], torch.tensor(int(match[1]), device="cpu").eq)
        rest = within(size_of(["input", "self"], 1), "classes")
    elif "index out of range in self" in message and (rows := size_of(["weight", "self"], 0)):
        found = first(["indices", "index", "input"], lambda tensor: (tensor < 0) | (tensor >= rows))
        rest = within(rows, "rows")
    elif match := re.search(r"index (-?\d+) is out of bounds for dimension \d+ with size (\d+)", message):
        found = first(["index", "indices", *tensors], torch.tensor(int(match[1]), device="cpu").eq)
        rest = within(int(match[2]), "entries")
    elif match := re.search(r"all elements of (input|target) should be between 0 and 1", message):
        found = first([match[1], "self"], lambda tensor: ~((tensor >= 0) & (tensor <= 1)), floating=True)
        rest = ", but a probability lies between 0 and 1"
    elif "probability tensor contains" in message or "Expected p_in >= 0" in message:
        found = first(tensors, lambda tensor: ~(tensor.isfinite() & (tensor >= 0)), floating=True)
        rest = ", which is no probability"
    elif "Class values must be" in message:
        negative = "non-negative" in message
        found = first(tensors, lambda tensor: tensor < 0 if negative else tensor == tensor.max())
    return found and found + rest


def _users_name(role: str, tensor: torch.Tensor, scopes: list[FrameType]) -> tuple[str, torch.Tensor]:
    """The variable that holds the tensor, or the same elements in another shape."""
    if name := frames.name_of(tensor, scopes):
        return name, tensor
    for scope in scopes:
        for name, value in frames.variables_of(scope).items():
            same = (
                type(value) is torch.Tensor and value.layout is torch.strided and value.dtype == tensor.dtype
            )
            if same and (value.data_ptr(), value.numel()) == (tensor.data_ptr(), tensor.numel()):
                return name, value
    return role, tensor


def from_traceback(error: BaseException) -> str | None:
    entries = list(frames.walk(error.__traceback__))[::-1]
    own = [entry for entry in entries if frames.is_users(entry.tb_frame)]
    if not own:
        return None
    values: dict[str, Any] = {} if entries[0] is own[0] else frames.variables_of(entries[0].tb_frame)
    lines = frames.source_of(own[0].tb_frame.f_code.co_filename).splitlines()
    scope = own[0].tb_frame.f_globals | frames.variables_of(own[0].tb_frame)
    for word in re.findall(r"\w+", "".join(lines[own[0].tb_lineno - 1 : own[0].tb_lineno])):
        values.setdefault(word, scope.get(word))
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    return explain(str(error), tensors, [entry.tb_frame for entry in own])
