"""Keras' state of the process, for transfer/ambient.py, and its models, which cross by being saved."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from colabguard.transfer.handling import Handling
from colabguard.transfer.instances import STATE, reduce_by_protocol

if TYPE_CHECKING:
    from colabguard.transfer.writer import Writer


def read_counters(state: Any) -> dict[str, Any]:
    """Layers are named by counters (`dense_2`), and a model refuses two layers of one name."""
    generator = state.get_global_attribute("global_seed_generator")
    return {
        "names": dict(state.get_global_attribute("object_name_uids") or {}),
        "seed": state.get_global_attribute("global_random_seed"),
        "generator": generator and sys.modules["keras"].ops.convert_to_numpy(generator.state).tolist(),
    }


def write_counter(state: Any, key: str, value: Any) -> None:
    names = (state.get_global_attribute("object_name_uids") or defaultdict(int)).copy()
    if key == "names":
        names = defaultdict(int, value)
    elif key == "seed":
        state.set_global_attribute("global_random_seed", value)
    else:
        generator = value and sys.modules["keras"].random.SeedGenerator(seed=0)  # which takes a name
        if generator:
            generator.state.assign(value)
        state.set_global_attribute("global_seed_generator", generator)
    state.set_global_attribute("object_name_uids", names)


def read_config(_: Any) -> dict[str, Any]:
    config = sys.modules["keras"].config
    values = {name: getattr(config, name)() for name in ("floatx", "epsilon", "image_data_format")}
    return values | {"dtype_policy": config.dtype_policy().name}


def write_config(_: Any, key: str, value: Any) -> None:
    getattr(sys.modules["keras"].config, f"set_{key}")(value)


def _reduce_layer(writer: Writer, layer: Any) -> Any:
    if writer.direction in ("in", "back"):
        _note_shared_weights(writer, layer)
    return reduce_by_protocol(writer, layer)


def _note_shared_weights(writer: Writer, layer: Any) -> None:
    """Each model is saved and loaded on its own, so layers that two of them share become two."""
    weights, kind = set(map(id, layer.weights)), sys.modules["keras"].Layer
    layers = {name: held for name, held in writer.site.variables().items() if issubclass(type(held), kind)}
    sharers = [name for name, held in layers.items() if not weights.isdisjoint(map(id, held.weights))]
    if any(layers[name] is not layer for name in sharers):
        writer.notes.append(
            f"Keras layers that are shared through {', '.join(f'`{name}`' for name in sharers)} become "
            "separate copies when they cross. Reach them through one model, such as `model.layers[0]`."
        )


HANDLINGS = {"keras.src.layers.layer.Layer": Handling(_reduce_layer, (STATE,), fragile=True)}
