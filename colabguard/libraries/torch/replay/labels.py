"""Child process: note which origin each value that is not finite comes from, in little memory."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch

Labelling = int | torch.Tensor  # one number for all that is not finite in a tensor, or one for each element
UNKNOWN = 0


def is_finite(tensor: torch.Tensor) -> bool:
    """Return whether every element is finite.

    Unlike `isfinite`, this makes nothing of the tensor's size.
    """
    if tensor.is_complex() or not tensor.numel():
        return bool(tensor.isfinite().all())
    return all(math.isfinite(end.item()) for end in (tensor.amin(), tensor.amax()))


class Labels:
    """The number of the `Birth` that each non-finite element comes from.

    Labels are kept by storage, so that views share them, and go when it does.
    """

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, Labelling] = weakref.WeakKeyDictionary()

    def of(self, tensor: torch.Tensor) -> Labelling:
        labels = self._by_storage.get(tensor.untyped_storage(), UNKNOWN)
        if isinstance(labels, int):
            return labels
        return _over(labels, tensor) if len(labels) == _elements_in_storage(tensor) else UNKNOWN

    def copy_of(self, tensor: torch.Tensor) -> Labelling:
        labels = self.of(tensor)
        return labels if isinstance(labels, int) else labels.clone()

    def set(self, tensor: torch.Tensor, where: torch.Tensor, birth: int) -> None:
        storage = tensor.untyped_storage()
        count = _elements_in_storage(tensor)
        labels = self._by_storage.get(storage, UNKNOWN)
        is_whole = tensor.numel() == count and 0 not in tensor.stride()
        if is_whole and bool((where | tensor.isfinite()).all()):
            self._by_storage[storage] = birth
            return
        if isinstance(labels, int) or len(labels) != count:
            common = labels if isinstance(labels, int) else UNKNOWN
            labels = torch.full((count,), common, dtype=_type_for(common), device=tensor.device)
        labels = labels.to(torch.promote_types(labels.dtype, _type_for(birth)))
        self._by_storage[storage] = labels
        if 0 in tensor.stride():  # `masked_fill_` refuses an expanded tensor
            _over(labels, tensor).data[where.nonzero(as_tuple=True)] = birth
        else:
            _over(labels, tensor).masked_fill_(where, birth)


def _elements_in_storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().nbytes()) // tensor.element_size()


def _over(labels: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _type_for(birth: int) -> torch.dtype:
    return torch.uint8 if birth < 256 else torch.int32
