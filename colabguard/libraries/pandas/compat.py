"""Private names of pandas: the blocks inside a frame, and its table of options."""

from __future__ import annotations

import functools
import importlib
import operator
import sys
from typing import Any

import numpy as np

REFERENCES_CLASS = "pandas._libs.internals.BlockValuesRefs"
DERIVED_ATTRIBUTES = ("_mgr", "_flags", "_item_cache", "_cacher", "_is_copy")


def parts(frame: Any) -> list[Any]:
    """A frame's axes, then each block's values and its count of who shares them."""
    return [*frame._mgr.axes, *(part for block in frame._mgr.blocks for part in (block.values, block.refs))]


def read_blocks(frame: Any) -> tuple[type, list[Any], list[Any]]:
    """The class of a frame's manager, its axes, and a recipe for each of its blocks."""
    manager = frame._mgr
    recipes = [
        (type(block), block.values, block.mgr_locs.as_array.tolist(), block.ndim, block.refs)
        for block in manager.blocks
    ]
    return type(manager), list(manager.axes), recipes


def set_blocks(
    frame: Any, manager: Any, axes: list[Any], recipes: list[Any], allows_duplicates: bool
) -> None:
    """Make a frame anew, in place, from what `read_blocks` gave."""
    placement = importlib.import_module("pandas._libs.internals").BlockPlacement
    blocks = [
        cls(values, placement(np.array(columns, np.intp)), ndim, references)
        for cls, values, columns, ndim, references in recipes
    ]
    data = manager(blocks[0], axes[0]) if len(axes) == 1 else manager(tuple(blocks), axes, False)
    vars(frame).clear()
    sys.modules["pandas.core.generic"].NDFrame.__init__(frame, data)
    frame.flags._allows_duplicate_labels = allows_duplicates


def references_of(index: Any) -> Any:
    return vars(index).get("_references")


def set_references(index: Any, references: Any) -> None:
    if references is not index._references:
        index._references = references
        references.add_index_reference(index)


def options() -> dict[str, Any]:
    """Every option that is not deprecated. `get_option` matches patterns, which is slow."""
    config = sys.modules["pandas._config.config"]
    names = config._registered_options.keys() - config._deprecated_options.keys()
    return {
        name: functools.reduce(operator.getitem, name.split("."), config._global_config) for name in names
    }
