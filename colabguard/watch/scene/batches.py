"""Which samples of a data set each loader gave last. A library's hooks keep this up."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from colabguard.model.report import BadSample, Batch
from colabguard.watch.scene.variables import name_of

_MOST_KEPT = 512
_MOST_SHOWN = 64
_MOST_LOADERS = 3
_MOST_AHEAD = 64

# Gets a value, the tensor that it was found in, and the size of the batch.
RowFinder = Callable[[float, Any, int], int | None]


@dataclass(eq=False)
class Draws:
    """The indices of the batches of one pass over a loader."""

    loader: weakref.ref[Any]
    lag: int = 0  # batches that a wrapper draws ahead of the loop
    asked: deque[Any] = field(default_factory=deque)  # of the sampler, and not yet given
    given: deque[Any] = field(default_factory=lambda: deque(maxlen=_MOST_KEPT))
    is_loading: bool = False
    # For each of the last batches given: what finds the row that holds a value.
    finders: deque[RowFinder | None] = field(default_factory=lambda: deque(maxlen=_MOST_AHEAD))

    def in_use(self, unused: int) -> tuple[Any, Any]:
        """Return the indices of the batch in use, and of the one before.

        `unused` more batches have been drawn since.
        """
        back = 0 if self.is_loading else self.lag + unused
        batches = [None, None, *self.given, *([self.asked[0]] if self.is_loading and self.asked else [])]
        return (batches[-1 - back], batches[-2 - back]) if back < len(batches) - 1 else (None, None)


@dataclass
class _InUse:
    passes: list[Draws] = field(default_factory=list)  # latest last
    has_stepped: bool = False  # since the last draw
    unused: int = 0  # batches that a library's loop has drawn, and not begun


in_use = _InUse()


def note_draw(draws: Draws) -> None:
    """Note a draw from a loader. The loaders that one step draws from are shown together."""
    if in_use.has_stepped:
        in_use.passes = [draws]
        in_use.has_stepped = False
    elif not in_use.passes or in_use.passes[-1] is not draws:
        in_use.passes = [*(each for each in in_use.passes if each.loader() is not draws.loader()), draws][
            -_MOST_LOADERS:
        ]


def note_end(draws: Draws) -> None:
    draws.finders.clear()
    in_use.passes = [each for each in in_use.passes if each is not draws]


def forget() -> None:
    for draws in in_use.passes:
        draws.finders.clear()
    in_use.passes = []
    in_use.unused = 0


def name_of_data(dataset: object, stack: list[FrameType]) -> str:
    return f"`{name}`" if (name := name_of(dataset, stack)) else f"the {type(dataset).__name__}"


def _present(stack: list[FrameType]) -> list[tuple[str, list[int], int | None]]:
    found = []
    stack = list(itertools.takewhile(lambda frame: frame.f_code.co_name != "__getitem__", stack))
    for draws in [each for each in in_use.passes if each.is_loading] or in_use.passes:
        indices, earlier = draws.in_use(in_use.unused)
        indices = [indices] if type(indices) is int else indices
        if (
            isinstance(indices, list)
            and indices
            and all(hasattr(type(index), "__index__") for index in indices)
        ):
            loader = draws.loader()
            name = name_of(loader, stack) if loader is not None else None
            dataset = vars(loader).get("dataset") if loader is not None else None
            source = (
                f"`{name}.dataset`"
                if name
                else name_of_data(dataset, stack)
                if dataset is not None
                else "the data set"
            )
            found.append(
                (source, list(map(int, indices)), len(earlier) if isinstance(earlier, list) else None)
            )
    return found


def present_batches(stack: list[FrameType]) -> list[Batch]:
    return [
        Batch(source, indices[:_MOST_SHOWN], len(indices), earlier)
        for source, indices, earlier in _present(stack)
    ]


def sample_at(row: int, rows: int, stack: list[FrameType]) -> BadSample | None:
    """Return the sample in one row of the batch that is being collated."""
    match _present(stack):
        case [(source, indices, _)] if rows == len(indices):
            return BadSample(indices[row], source)
    return None


def sample_holding(value: float, tensor: Any, stack: list[FrameType]) -> BadSample | None:
    """Return the sample of the present batch that holds a value.

    The value is sought in the batch as the loader gave it: the failing tensor may have another order.
    """
    match _present(stack), in_use.passes:
        case [(source, indices, _)], [draws] if not draws.is_loading:
            back = draws.lag + in_use.unused
            find = draws.finders[-1 - back] if back < len(draws.finders) else None
            if find and (row := find(value, tensor, len(indices))) is not None:
                return BadSample(indices[row], source)
    return None
