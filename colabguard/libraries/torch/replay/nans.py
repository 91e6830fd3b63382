"""Child process: follow each non-finite value from the op that made it to the weight that it ruins.

Every such element carries the number of its birth. An op's result inherits a birth only if, with
the others' elements made finite, it is still not finite. So a masked-out NaN is never blamed.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from colabguard.child import frames
from colabguard.libraries.torch import compat, culprits
from colabguard.libraries.torch.replay.lines import Lines, current_line
from colabguard.log import BestEffort
from colabguard.model.findings import Finding
from colabguard.model.report import Frame
from colabguard.model.units import as_sentence

_HARMLESS, _MOST_SUSPECTS = 0.5, 8
Named = list[tuple[str | None, torch.Tensor]]


@dataclass
class Birth:
    """Where a value that is not finite was first made."""

    what: str
    line: Frame | None
    culprit: str | None = None
    is_data: bool = False  # it was there before this step
    entered: bool = False
    is_mask: bool = False  # an infinity put there on purpose
    in_backward: bool = False


def _dense(value: Any) -> torch.Tensor | None:
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta or value.is_nested:
        return None
    value = compat.stored_values(value)
    floating = value.is_floating_point() or value.is_complex()
    return value if floating and value.layout is torch.strided and value.element_size() > 1 else None


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [tensor for leaf in compat.tree_leaves(tree) if (tensor := _dense(leaf)) is not None]


def _named(tensors: list[torch.Tensor]) -> Named:
    """With the names that they have on the user's line."""
    frame = next(iter(frames.users_frames()), None)
    if frame is None:
        return [(None, tensor) for tensor in tensors]
    line = "".join(
        frames.source_of(frame.f_code.co_filename).split("\n")[frame.f_lineno - 1 : frame.f_lineno]
    )
    scope = frame.f_locals
    names = {
        id(scope.get(word, frame.f_globals.get(word))): word for word in reversed(re.findall(r"\w+", line))
    }
    return [(names.get(id(tensor)), tensor) for tensor in tensors]


class NanTracker(compat.dispatch_mode_class()):  # type: ignore[misc]
    """Follows NaN and infinity from op to op through one step."""

    supports_higher_order_operators = True

    def __init__(self, lines: Lines) -> None:
        super().__init__()
        self._lines, self._births = lines, [Birth("", None)]
        self._labels: dict[tuple[int, int], tuple[Any, torch.Tensor]] = {}
        self._escaped = 0  # the birth of the last such value to become a Python number
        self._forward: dict[int, tuple[str, Named]] = {}

    def _labels_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """One number for each element, shared with the tensor's views."""
        storage = tensor.untyped_storage()
        key, count = (
            (compat.address_of(storage), tensor.element_size()),
            storage.nbytes() // tensor.element_size(),
        )
        if key not in self._labels or len(self._labels[key][1]) != count:
            self._labels[key] = storage, torch.zeros(count, dtype=torch.int32, device=tensor.device)
        return self._labels[key][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _label(self, tensor: torch.Tensor, where: torch.Tensor, birth: int) -> None:
        self._labels_of(tensor).data[where.nonzero(as_tuple=True) if where.dim() else where] = birth

    def _born(self, birth: Birth) -> int:
        self._births.append(birth)
        return len(self._births) - 1

    def _suspects(self, tensors: list[torch.Tensor]) -> list[int]:
        found: set[int] = set()
        for tensor in tensors:
            if (bad := ~tensor.isfinite()).any():
                if (unknown := bad & (self._labels_of(tensor) == 0)).any():
                    is_mask = not tensor.is_complex() and bool(tensor[unknown].isneginf().all())
                    self._label(
                        tensor, unknown, self._born(Birth("", current_line(), is_data=True, is_mask=is_mask))
                    )
                found.update(self._labels_of(tensor)[bad].unique().tolist())
        return sorted(found)

    def enters_model(self, values: Any) -> None:
        for name, tensor in _named(_tensors(values)):
            for number in self._suspects([tensor]):
                if (birth := self._births[number]).is_data and not birth.entered:
                    where = ~tensor.isfinite() & (self._labels_of(tensor) == number)
                    birth.entered, birth.line = True, current_line()
                    birth.culprit = culprits.element(name or "input", tensor, where)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # `set_` only gives a tensor its memory, as for a batch from a loader's worker.
        if getattr(op, "is_view", True) or op.overloadpacket is torch.ops.aten.set_:
            return op(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            self._forward.setdefault(compat.next_node_number() - 1, (_name(op), _named(inputs)))
            self.enters_model(inputs)
        with torch.no_grad():
            suspects = self._suspects(inputs)
            before = (
                [(tensor.clone(), self._labels_of(tensor).clone()) for tensor in inputs] if suspects else []
            )
        result = op(*args, **kwargs)
        if suspects and type(result) is float:
            self._escaped = suspects[0]
        with BestEffort("following a NaN"), torch.no_grad():
            self._attribute(op, (args, kwargs), inputs, before, suspects, result)
        return result

    def _attribute(
        self, op: Any, call: Any, inputs: list[torch.Tensor], before: Any, suspects: list[int], result: Any
    ) -> None:
        # Inputs count as results: BatchNorm writes to its statistics without declaring so.
        outputs = [*_tensors(result), *inputs]
        left = [~tensor.isfinite() for tensor in outputs]
        if not getattr(compat.schema_of(op), "is_mutable", False):
            for at, (old, _) in enumerate(before, len(outputs) - len(inputs)):
                left[at] &= old.isfinite()
        if not any(where.any() for where in left):
            return
        verdicts: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        for number, again in self._reruns(op, call, before, suspects):
            new = 0
            for at, tensor in enumerate(outputs):
                where = left[at] if again is None else left[at] & ~again[at].isfinite()
                if not where.any():
                    continue
                left[at] = left[at] & ~where
                # A mask is innocent, but the op that makes a NaN of it is not.
                fresh = (
                    where & tensor.isnan() if self._births[number].is_mask else where if not number else None
                )
                verdicts.append((tensor, where, number))
                if fresh is not None and fresh.any():
                    new = (
                        new
                        or self._returned(call)
                        or self._born(self._birth(op, call, inputs, tensor, fresh))
                    )
                    verdicts.append((tensor, fresh, new))
        for tensor, where, number in verdicts:
            self._label(tensor, where, number)

    def _returned(self, call: Any) -> int:
        """LBFGS, or a clipping by hand, takes a NaN out with `item()` and brings it back as a number."""
        numbers = (leaf for leaf in compat.tree_leaves(call) if type(leaf) is float)
        return self._escaped if any(map(math.isnan, numbers)) else 0

    def _reruns(self, op: Any, call: Any, before: Any, suspects: list[int]) -> Iterator[tuple[int, Any]]:
        """For no birth (0), then for each: the outputs when only its elements are not finite.

        None in their place means: all that is left.
        """
        suspects = sorted(suspects, key=lambda number: self._births[number].is_mask)[:_MOST_SUSPECTS]
        for number in [0, *suspects[:-1]] if suspects else ():
            copies = [
                old.masked_fill(~old.isfinite() & ((labels != number) | (not number)), _HARMLESS)
                for old, labels in before
            ]
            supply = iter(copies)
            try:
                if torch.Tag.nondeterministic_seeded in op.tags or any(
                    getattr(x, "is_sparse", False) for x in compat.tree_leaves(call)
                ):
                    break
                args, kwargs = compat.tree_map(lambda leaf, supply=supply: _stand_in(leaf, supply), call)
                yield number, [*_tensors(op(*args, **kwargs)), *copies]
            except RuntimeError:
                break
        yield suspects[-1] if suspects else 0, None

    def _birth(
        self, op: Any, call: Any, inputs: list[torch.Tensor], output: torch.Tensor, where: torch.Tensor
    ) -> Birth:
        value = "NaN" if output[where].isnan().any() else "an infinity"
        node = compat.running_node()
        if node is None:
            what, line, named = f"{_name(op)} made {value}", current_line(), _named(inputs)
        else:
            name, named = self._forward.get(compat.node_number(node), (node.name(), []))
            what, line = (
                f"the gradient of {name} ({node.name()}) made {value}",
                self._lines.of(compat.node_number(node)),
            )
        numbers = [
            leaf for leaf in compat.tree_leaves(call) if type(leaf) is float and not math.isfinite(leaf)
        ]
        if any(map(math.isnan, numbers)):
            return Birth(what, line, "it was given a Python number that is NaN", in_backward=node is not None)
        first = torch.zeros_like(where)
        first[tuple(where.nonzero()[0])] = True
        facts = []
        for number, (variable, tensor) in enumerate(named, 1):
            if tensor.shape == where.shape and tensor is not output:
                unnamed = f"its input {number}" if len(named) > 1 else "its input"
                unnamed += " at " if tensor.dim() else ""
                facts.append(culprits.element(variable or unnamed, tensor, first))
        return Birth(
            what,
            line,
            ", and ".join(facts[:2]) or None,
            is_mask=bool(numbers) and value != "NaN",
            in_backward=node is not None,
        )

    def finding(self, name: str, tensor: torch.Tensor) -> Finding:
        birth = min(
            (self._births[number] for number in self._suspects([tensor])), key=lambda birth: birth.is_mask
        )
        because = f": {birth.culprit}" if birth.culprit else ""
        if not birth.is_data:
            return Finding(
                f"{as_sentence(birth.what)}, which reached `{name}`{because}.",
                birth.line,
                in_backward=birth.in_backward,
            )
        if birth.entered:
            text = f"No op made it. It came with the data, and entered the model at the origin line{because}."
            return Finding(text, birth.line, came_with_batch=True)
        return Finding(
            "It was not made in this step: the origin line read it from an earlier value.", birth.line
        )


def _stand_in(leaf: Any, copies: Iterator[torch.Tensor]) -> Any:
    if _dense(leaf) is not None:
        return next(copies)
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf


def _name(op: Any) -> str:
    name = str(op.name()).partition(".")[0]
    return "a cast (aten::_to_copy)" if name == "aten::_to_copy" else name
