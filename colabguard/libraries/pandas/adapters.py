"""Frames and series, by their blocks.

Under copy-on-write, frames share memory and pandas counts who does. Those counts must cross too,
or a write to one frame would show in its siblings.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from colabguard.libraries.pandas import compat
from colabguard.transfer.adapters.instances import Summary, fill, new
from colabguard.transfer.pickling.components import Edge
from colabguard.transfer.pickling.reader import current_reader
from colabguard.transfer.pickling.type_adapter import TypeAdapter, TypeSupport
from colabguard.transfer.pickling.writer import Writer


class Blocks(Summary):
    """The data and the axes of a frame or a series."""

    def read(self, obj: Any) -> Any:
        # Accessors such as `.str` are cached under the name of their descriptor.
        attributes = {
            name: value
            for name, value in vars(obj).items()
            if name not in compat.DERIVED_ATTRIBUTES
            and "Accessor" not in type(_class_attribute(obj, name)).__name__
        }
        return *compat.read_blocks(obj), attributes, obj.flags.allows_duplicate_labels

    def apply(self, obj: Any, content: Any) -> None:
        manager, axes, recipes, attributes, allows_duplicates = content
        compat.set_blocks(obj, manager, axes, recipes, allows_duplicates)
        vars(obj).update(attributes)

    def edges(self, obj: Any, view: Any) -> Iterable[Edge]:
        return ((("part", index), part) for index, part in enumerate(compat.parts(obj)))


def _class_attribute(obj: object, name: str) -> object:
    return next((vars(cls)[name] for cls in type(obj).__mro__ if name in vars(cls)), None)


class Names(Summary):
    """The names of an index."""

    def read(self, obj: Any) -> Any:
        return list(obj.names), compat.references_of(obj)

    def apply(self, obj: Any, content: Any) -> None:
        names, references = content
        if list(obj.names) != names:
            obj.names = names
        if references is not None:
            compat.set_references(obj, references)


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
_INDEX = TypeAdapter(_reduce_index, (NAMES,))
ADAPTERS = TypeSupport(
    {
        "pandas.core.generic.NDFrame": TypeAdapter(
            lambda writer, frame: (new, (type(frame),), [(BLOCKS, BLOCKS.read(frame))], None, None, fill),
            (BLOCKS,),
            lambda frame: (new, (type(frame),)),
        ),
        compat.REFERENCES_CLASS: TypeAdapter(_reduce_references),
        "pandas.core.indexes.base.Index": _INDEX,
        "pandas.Index": _INDEX,
    },
    links={"part": lambda frame, index: compat.parts(frame)[index]},
)
