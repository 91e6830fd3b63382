"""Child process: just before it is stopped for memory, find the variables that hold the most."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

from colabguard.child import frames
from colabguard.model.units import MIB, counted, size_text
from colabguard.transfer.paths import is_leaf

_SAMPLE, _DEEPEST, _MOST_NODES = 16, 3, 2000
_CONTAINERS = (list, tuple, set, deque, dict)


def _graph(tensor: Any) -> tuple[int, int]:
    """The nodes of a tensor's autograd graph, and the bytes that they keep."""
    pending, seen, sizes = [tensor.grad_fn], set[Any](), {}
    while pending and len(seen) < _MOST_NODES:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
        for name in (name for name in dir(node) if name.startswith("_saved_") or name == "variable"):
            with contextlib.suppress(Exception):  # freed by backward, or not a tensor
                saved = getattr(node, name)
                if type(saved).__name__ != "Parameter":
                    sizes[saved.data_ptr()] = saved.nbytes
    return len(seen), sum(sizes.values())


def _weigh(value: Any, depth: int = 0) -> tuple[int, int]:
    """An estimate of the bytes behind a value, and of the graph nodes among them."""
    if isinstance(value, _CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
        sample = (
            [_weigh(item, depth + 1) for item in itertools.islice(items, _SAMPLE)] if depth < _DEEPEST else []
        )
        scale = len(value) / max(1, len(sample))
        size, nodes = (int(scale * sum(weight[at] for weight in sample)) for at in (0, 1))
        return sys.getsizeof(value) + size, nodes
    if type(value).__module__.startswith(("torch", "numpy")) and hasattr(value, "nbytes"):
        nodes, saved = _graph(value) if getattr(value, "grad_fn", None) is not None else (0, 0)
        return value.nbytes + saved + 500 * nodes, nodes
    return sys.getsizeof(value), 0


def _candidates(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if is_leaf(value) and not isinstance(value, str | bytes):
        return
    small_dict = isinstance(value, dict) and len(value) <= _SAMPLE and all(type(key) is str for key in value)
    if small_dict and depth < _DEEPEST:
        for key, held in value.items():
            yield from _candidates(f"{name}[{key!r}]", held, depth + 1)
    elif isinstance(value, _CONTAINERS) or hasattr(type(value), "nbytes") or not hasattr(value, "__dict__"):
        yield name, value
    elif depth < 2:
        for key, held in list(vars(value).items())[:200]:
            yield from _candidates(f"{name}.{key}", held, depth + 1)


def survey(frame: FrameType | None, unchanged: set[int]) -> list[str]:
    """The likeliest holders, as sentences. `unchanged` has the ids of the buffers that were sent."""
    weighed = {}
    for scope in filter(frames.is_users, frames.outward(frame)):
        for variable, held in frames.variables_of(scope).items():
            with contextlib.suppress(Exception):
                for name, value in () if variable.startswith("_") else _candidates(variable, held):
                    if id(value) not in weighed and id(value) not in unchanged:
                        weighed[id(value)] = (*_weigh(value), name, value)
    found = []
    for size, nodes, name, value in sorted(weighed.values(), key=lambda entry: -entry[0]):
        many = isinstance(value, _CONTAINERS)
        if many and nodes and (len(value) > 2 or size > 20 * MIB):
            items = counted(len(value), "tensor")
            found.append(f"`{name}` holds {items} that keep their autograd graphs (about {size_text(size)})")
        elif nodes >= _MOST_NODES // 10 and size > 20 * MIB:
            found.append(f"`{name}` keeps a growing autograd graph (about {size_text(size)})")
        elif size > 20 * MIB:
            found.append(
                f"`{name}` holds about {size_text(size)}"
                + (f" in {counted(len(value), 'item')}" if many else "")
            )
    return found[:3]
