"""Private names of Keras."""

from __future__ import annotations

from typing import Any

GLOBAL_STATE = "keras.src.backend.common.global_state"  # the module that holds its counters
LAYER_CLASS = "keras.src.layers.layer.Layer"


def all_layers(layer: Any) -> list[Any]:
    """A layer and all that are nested in it."""
    return list(layer._flatten_layers())


def seed_states(layer: Any) -> list[Any]:
    """The variables that hold where each dropout's seeds have got to."""
    return [generator.state for part in all_layers(layer) for generator in part._seed_generators]
