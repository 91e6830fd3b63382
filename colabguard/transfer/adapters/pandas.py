"""Frames and series, by their blocks.

Under copy-on-write, frames share memory and pandas counts who does. Those counts must cross too,
or a write to one frame would show in its siblings.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from colabguard.transfer.facets import Edge
from colabguard.transfer.handling import Handling
from colabguard.transfer.instances import Summary, fill, new
from colabguard.transfer.reader import current_reader

if TYPE_CHECKING:
    from colabguard.transfer.writer import Writer

_DERIVED = ("_mgr", "_flags", "_item_cache", "_cacher", "_is_copy")


def parts(frame: Any) -> list[Any]:
    return [*frame._mgr.axes, *(part for block in frame._mgr.blocks for part in (block.values, block.refs))]


class Blocks(Summary):
    def read(self, obj: Any) -> Any:
        manager = obj._mgr
        blocks = [(type(b), b.values, b.mgr_locs.as_array.tolist(), b.ndim, b.refs) for b in manager.blocks]
        # Accessors such as `.str` are cached under the name of their descriptor.
        attributes = {
            name: value
            for name, value in vars(obj).items()
            if name not in _DERIVED and "Accessor" not in type(_class_attribute(obj, name)).__name__
        }
        return type(manager), list(manager.axes), blocks, attributes, obj.flags.allows_duplicate_labels

    def apply(self, obj: Any, content: Any) -> None:
        import numpy as np
        import pandas as pd
        from pandas._libs.internals import BlockPlacement

        manager, axes, recipes, attributes, duplicates = content
        blocks = [
            cls(values, BlockPlacement(np.array(places, np.intp)), ndim, refs)
            for cls, values, places, ndim, refs in recipes
        ]
        vars(obj).clear()
        pd.core.generic.NDFrame.__init__(
            obj, manager(blocks[0], axes[0]) if len(axes) == 1 else manager(tuple(blocks), axes, False)
        )
        vars(obj).update(attributes)
        obj.flags._allows_duplicate_labels = duplicates

    def edges(self, obj: Any, view: Any) -> Iterable[Edge]:
        return ((("part", index), part) for index, part in enumerate(parts(obj)))


def _class_attribute(obj: object, name: str) -> object:
    return next((vars(cls)[name] for cls in type(obj).__mro__ if name in vars(cls)), None)


class Names(Summary):
    def read(self, obj: Any) -> Any:
        return list(obj.names), vars(obj).get("_references")

    def apply(self, obj: Any, content: Any) -> None:
        names, references = content
        if list(obj.names) != names:
            obj.names = names
        if references is not None and references is not obj._references:
            obj._references = references
            references.add_index_reference(obj)


class _Sibling:
    """Stands for the frames that share a block's memory and did not cross."""


def new_references(cls: Any, shared: bool) -> Any:
    references = cls()
    if shared:
        current_reader().keep_alive.append(sibling := _Sibling())
        references.add_index_reference(sibling)
    return references


def _reduce_references(writer: Writer, references: Any) -> Any:
    return new_references, (type(references), writer.direction == "in" and references.has_reference())


def _reduce_index(writer: Writer, index: Any) -> Any:
    return *index.__reduce__()[:2], [(NAMES, NAMES.read(index))], None, None, fill


BLOCKS, NAMES = Blocks(), Names()
_INDEX = Handling(_reduce_index, (NAMES,))
HANDLINGS = {
    "pandas.core.generic.NDFrame": Handling(
        lambda writer, frame: (new, (type(frame),), [(BLOCKS, BLOCKS.read(frame))], None, None, fill),
        (BLOCKS,),
        lambda frame: (new, (type(frame),)),
    ),
    "pandas._libs.internals.BlockValuesRefs": Handling(_reduce_references),
    "pandas.core.indexes.base.Index": _INDEX,
    "pandas.Index": _INDEX,
}
