"""Who uses a storage on a device. That decides whether it may be emptied."""

from __future__ import annotations

import gc
import itertools
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from colabguard.libraries.torch import compat
from colabguard.log import BestEffort
from colabguard.transfer.buffers.regions import Region


def nodes_behind(tensors: Iterable[Any], most: float = math.inf) -> Iterator[Any]:
    """Yield the nodes of the tensors' autograd graphs, each once."""
    pending = [tensor.grad_fn for tensor in tensors]
    seen = set[Any]()
    while pending and len(seen) < most:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


def kept_by(node: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors that a node keeps alive."""
    yield from (tensor for _, tensor in compat.saved_tensors(node))
    if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
        yield leaf


def instances_of(*classes: type) -> list[Any]:
    """Return all instances of the classes in this process. None of their own code runs."""
    return [obj for obj in gc.get_objects() if issubclass(type(obj), classes)]


def storage_on_device(obj: Any) -> Any:
    """Return the storage of a dense tensor, or a storage itself, if it is on a device. Else return None."""
    if issubclass(type(obj), torch.Tensor):
        with compat.without_function_modes():
            is_wrapper = type(obj).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
            if is_wrapper or obj.is_cpu or obj.layout is not torch.strided or not compat.has_storage(obj):
                return None
            obj = obj.untyped_storage()
    return obj if type(obj) is torch.UntypedStorage and obj.device.type not in ("cpu", "meta") else None


def gradients_of(tensors: Iterable[Any]) -> list[Any]:
    with compat.without_function_modes():
        return [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]


def tensors_by_storage() -> dict[Any, list[Any]]:
    """Return all the tensors that Python can see on any device, grouped by storage."""
    tensors = instances_of(torch.Tensor)
    found = defaultdict(list)
    for tensor in {id(tensor): tensor for tensor in (*tensors, *gradients_of(tensors))}.values():
        if (storage := storage_on_device(tensor)) is not None:
            found[storage].append(tensor)
    return found


def immovable(regions: list[Region]) -> dict[int, str]:
    """Return why each storage whose address must not change has to stay, by its id."""
    classes = set(map(type, gc.get_objects()))
    if any(issubclass(cls, torch.cuda.CUDAGraph) for cls in classes):
        return {id(region.owner): "a CUDA graph holds their addresses" for region in regions}
    users = tensors_by_storage()
    borrowed = [storage.data_ptr() for storage in users if not storage.resizable()] + _foreign_addresses(
        classes
    )
    tensors = [tensor for group in users.values() for tensor in group]
    with compat.without_function_modes():
        saved = [tensor for node in nodes_behind(tensors) for tensor in kept_by(node)]
        held_by_torch = set(map(id, (*saved, *gradients_of(tensors), *map(compat.base_of, tensors))))
        # What else holds a plain tensor from C++ may be a DLPack capsule.
        lent = {
            id(storage)
            for storage, group in users.items()
            for tensor in group
            if type(tensor) is torch.Tensor and not tensor.requires_grad
            if id(tensor) not in held_by_torch and compat.is_held_natively(tensor)
        }
    return {
        id(region.owner): "another library holds some of their memory"
        for region in regions
        if not region.owner.resizable()
        or id(region.owner) in lent
        or any(region.address <= address < region.address + region.size for address in borrowed)
    }


def _foreign_addresses(classes: set[type]) -> list[int]:
    """Return the addresses of arrays of CuPy, Numba and the like, which may share a tensor's memory."""
    foreign = [
        cls
        for cls in classes
        if not issubclass(cls, torch.Tensor)
        and any("__cuda_array_interface__" in vars(base) for base in cls.__mro__)
    ]
    addresses = []
    for array in instances_of(*foreign) if foreign else ():
        with BestEffort("reading an array's address"):
            addresses.append(array.__cuda_array_interface__["data"][0])
    return addresses


def move_to_host(contents: list[tuple[Any, Region]]) -> list[object]:
    users = tensors_by_storage()
    moved = list[object]()
    for storage, content in contents:
        host = torch.UntypedStorage(content.size, device="cpu")
        Region(host.data_ptr(), content.size, host).copy_from(content)
        with compat.without_function_modes():
            # Views first, as each holds its base.
            for tensor in sorted(users.get(storage, ()), key=lambda tensor: compat.base_of(tensor) is None):
                form = tensor.storage_offset(), tensor.shape, tensor.stride()
                _become(tensor, torch.empty(0, dtype=tensor.dtype, device="cpu").set_(host, *form))
                moved.append(tensor)
    return moved


def _become(tensor: Any, other: Any) -> None:
    try:
        tensor.data = other
    except RuntimeError:  # that works only between the devices that torch itself knows
        twin = compat.as_subclass(type(tensor), other).requires_grad_(tensor.requires_grad)
        vars(twin).update(vars(tensor))
        torch.utils.swap_tensors(tensor, twin)


def abandoned(objects: list[Any], references: Mapping[int, int]) -> list[list[Any]]:
    """Return each storage among the objects that only the caller uses, followed by its tensors.

    This counts references, so that a holder which is not understood keeps its storage.
    """
    # Two that nothing else holds show what this count adds. A storage's tensor may add to its count.
    probes: list[Any] = [torch.empty(1, device="cpu"), torch.UntypedStorage(1, device="cpu")]
    probes.append(probes[0].untyped_storage())
    *counts, of_tensor, of_bare_storage, of_storage = map(sys.getrefcount, itertools.chain(objects, probes))
    others = {id(obj): count - references.get(id(obj), 0) for obj, count in zip(objects, counts, strict=True)}
    unused: defaultdict[int, list[Any]] = defaultdict(list)
    for tensor in objects:
        is_unused = issubclass(type(tensor), torch.Tensor) and others[id(tensor)] == of_tensor
        if is_unused and not (compat.is_held_natively(tensor) or weakref.getweakrefcount(tensor)):
            unused[id(storage_on_device(tensor))].append(tensor)
    return [
        [storage, *unused[id(storage)]]
        for storage in objects
        if type(storage) is torch.UntypedStorage
        and compat.tensor_count(storage) == len(unused[id(storage)])
        and others[id(storage)] == (of_storage if unused[id(storage)] else of_bare_storage)
    ]
