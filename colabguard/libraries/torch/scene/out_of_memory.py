"""Child process: after a device has run out of memory, find what holds it, and free the failed step."""

from __future__ import annotations

import contextlib
import gc
import itertools
import re
import traceback
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch

from colabguard.code import frames
from colabguard.compat.frames import variables_of
from colabguard.libraries.torch import accelerators, compat
from colabguard.libraries.torch.accelerators import ask
from colabguard.libraries.torch.crossing.storage_users import (
    gradients_of,
    instances_of,
    kept_by,
    nodes_behind,
    storage_on_device,
)
from colabguard.model.findings import FullDevice, Holder
from colabguard.transfer.buffers.devices import release_device_memory
from colabguard.transfer.graph.paths import is_leaf
from colabguard.transfer.namespace import SHELL_NAMES

_DEEPEST = 7
_MOST_OBJECTS = 200_000
_CONTAINERS = (list, tuple, set, deque)


def is_about_a_full_device(error: BaseException) -> bool:
    return bool(accelerators.started()) and any(
        isinstance(each, torch.OutOfMemoryError)
        or (isinstance(each, RuntimeError) and "error: out of memory" in str(each.args[:1]))
        for each in _chain(error)
        if each is error or each is error.__cause__ or isinstance(error, RuntimeError)  # not a handler's typo
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


class _Tally:
    """Counts each storage of one device once, for whoever claims it first."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seen = set[int]()
        self.total = 0

    def claim(self, tensors: Iterable[Any]) -> int:
        before = self.total
        for storage in map(storage_on_device, tensors):
            if (
                storage is not None
                and storage.device == self._device
                and storage.data_ptr() not in self._seen
            ):
                self._seen.add(storage.data_ptr())
                self.total += storage.nbytes()
        return self.total - before


def survey(error: BaseException, free_ours: Callable[[], None]) -> FullDevice:
    """Return what holds the memory of the full device.

    Call this while the exception's frames still hold what the step had made.
    """
    device = _device_of(error)
    with_ours = ask(device, "memory_allocated", device) or 0
    free_ours()
    tally = _Tally(device)
    scopes = _users_scopes(error)
    modules = instances_of(torch.nn.Module)
    optimizers = instances_of(torch.optim.Optimizer)
    trained = [
        p
        for optimizer in optimizers
        for group in vars(optimizer).get("param_groups", ())
        for p in group["params"]
    ]
    tables = (vars(module).get(name, {}) for module in modules for name in compat.MODULE_TABLES[1:])
    trained += [tensor for table in tables for tensor in table.values() if isinstance(tensor, torch.Tensor)]
    # A quantized weight keeps its scales in its attributes.
    weights = tally.claim([*trained, *(held for tensor in trained for held in _tensors_in(vars(tensor)))])
    gradients = tally.claim(gradients_of(trained))
    state = tally.claim(
        _tensors_in([list(vars(optimizer).get("state", {}).values()) for optimizer in optimizers])
    )
    holders = filter(None, (_holder(name, value, tally) for name, value in scopes))
    variables = sorted(holders, key=lambda holder: -holder.size)
    allocated, reserved = (ask(device, name, device) for name in ("memory_allocated", "memory_reserved"))
    free, total = ask(device, "mem_get_info", device) or (None, None)
    return FullDevice(
        str(device),
        weights,
        gradients,
        state,
        variables[:50],
        activations=None if allocated is None else max(0, allocated - tally.total),
        cache=None if None in (allocated, reserved) else reserved - allocated,
        others=None if total is None or free is None or reserved is None else max(0, total - free - reserved),
        total=total,
        retained=max(0, with_ours - (allocated or 0)),
    )


def _device_of(error: BaseException) -> torch.device:
    devices = accelerators.in_use()
    named = re.search(r"GPU (\d+)", str(error))
    fitting = [device for device in devices if named and device.index == int(named[1])] or devices
    return max(fitting, key=lambda device: ask(device, "memory_allocated", device) or 0)


def _users_scopes(error: BaseException) -> list[tuple[str, Any]]:
    """Return the variables of the user's frames, those of the notebook first."""
    own = [entry.tb_frame for entry in frames.walk(error.__traceback__) if frames.is_users(entry.tb_frame)]
    return [
        item
        for frame in own
        for item in variables_of(frame).items()
        if not item[0].startswith("__") and item[0] not in SHELL_NAMES
    ]


def _tensors_in(root: object) -> list[torch.Tensor]:
    found: list[Any] = []
    seen = set[int]()
    pending = list[tuple[Any, int]]([(root, 0)])
    for value, depth in itertools.islice(pending, _MOST_OBJECTS):
        cls: Any = type(value)
        is_globals = cls is dict and dict.__contains__(value, "__builtins__")  # which lead to every variable
        if is_leaf(value) or id(value) in seen or issubclass(cls, type) or is_globals:
            continue
        seen.add(id(value))
        if issubclass(cls, torch.Tensor):
            found.append(value)
        elif (
            depth < _DEEPEST
            and (issubclass(cls, (*_CONTAINERS, dict)) or cls.__dictoffset__)
            and cls is not types.FunctionType
        ):
            pending += [(held, depth + 1) for held in gc.get_referents(value)[:_MOST_OBJECTS]]
    return found


def _holder(name: str, value: Any, tally: _Tally) -> Holder | None:
    """Return the device memory that a variable holds, or None if it holds none.

    A lone result of the failing step is one of its activations, and is not named.
    """
    tensors = _tensors_in(value)
    computed = [tensor for tensor in tensors if tensor.grad_fn is not None]
    is_collection = issubclass(type(value), (*_CONTAINERS, dict))
    hoards = is_collection and len(computed) > 2
    size = tally.claim(tensor for tensor in tensors if hoards or tensor.grad_fn is None)
    if hoards:
        size += tally.claim(saved for node in nodes_behind(computed) for saved in kept_by(node))
    items = len(computed) if hoards else len(value) if type(value) in (*_CONTAINERS, dict) else None
    return Holder(name, size, items, "graphs" if hoards else "data") if size else None


def free_failed_step(error: BaseException, first_node: int) -> None:
    """Free the activations of the step that failed.

    In a plain notebook, the traceback and the variables keep them until a restart. Graphs from earlier cells,
    whose nodes are numbered below `first_node`, are left as they are.
    """
    for each in _chain(error):
        innermost = [entry.tb_frame for entry in frames.walk(each.__traceback__)][-1:]
        # Not by the traceback, from which our own frames have been unlinked.
        for frame in (frame for start in innermost for frame in frames.outward(start)):
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()
                variables_of(frame)  # which empties a copy that Python has cached
        traceback.clear_frames(each.__traceback__)
    gc.collect()
    with compat.without_function_modes():
        computed = [tensor for tensor in instances_of(torch.Tensor) if tensor.grad_fn is not None]
        for node in nodes_behind(computed):
            if compat.node_number(node) >= first_node:
                for slot, _ in compat.saved_tensors(node):
                    slot.register_hooks(lambda tensor: None, _refuse)
    release_device_memory()


def _refuse(_: object) -> NoReturn:
    raise RuntimeError(
        "This graph was freed when its cell ran out of GPU memory. Run the forward pass again."
    )
