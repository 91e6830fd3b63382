"""Keras' state of the process, for transfer/ambient.py, and its models, which cross by being saved."""

from __future__ import annotations

import importlib
import sys
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from colabguard.transfer.handling import Handling
from colabguard.transfer.instances import State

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


def _recipe(layer: Any) -> tuple[Any, tuple[Any, ...]]:
    """Keras' own, plus what it leaves out: the notebook's classes, and where dropout's seeds have got to."""
    classes = {type(part) for part in layer._flatten_layers() if type(part).__module__ == "__main__"}
    seeds = [sys.modules["keras"].ops.convert_to_numpy(state).tolist() for state in _seed_states(layer)]
    return load_layer, (*layer.__reduce__(), sorted(classes, key=lambda cls: cls.__name__), seeds)


def _seed_states(layer: Any) -> list[Any]:
    return [generator.state for part in layer._flatten_layers() for generator in part._seed_generators]


def load_layer(load: Any, arguments: tuple[Any, ...], classes: list[type], seeds: list[Any]) -> Any:
    with importlib.import_module("keras").saving.custom_object_scope({cls.__name__: cls for cls in classes}):
        layer = load(*arguments)
    for state, seed in zip(_seed_states(layer), seeds, strict=True):
        state.assign(seed)
    return layer


class SavedLayer(State):
    """A layer or a model. It is updated by taking over the attributes of a loaded copy."""

    def parts(self, obj: Any) -> tuple[Any, Any]:
        return (*_recipe(obj), None, None), None


def _reduce_layer(writer: Writer, layer: Any) -> Any:
    if writer.direction in ("in", "back"):
        _note_shared_parts(writer, layer)
    return _recipe(layer)


def _note_shared_parts(writer: Writer, layer: Any) -> None:
    """Each model is saved and loaded on its own, so a layer or an optimizer that it shares becomes two."""
    weights, kind = set(map(id, layer.weights)), sys.modules["keras"].Layer
    optimizer = getattr(layer, "optimizer", None) or layer
    sharers = {
        name: held
        for name, held in writer.site.variables().items()
        if held is optimizer
        or (issubclass(type(held), kind) and not weights.isdisjoint(map(id, held.weights)))
    }
    if any(held is not layer for held in sharers.values()):
        writer.notes.append(
            f"Keras objects that are shared through {', '.join(f'`{name}`' for name in sharers)} become "
            "separate copies when they cross. Reach them through one model, as in `model.layers[0]` or "
            "`model.optimizer`."
        )


HANDLINGS = {"keras.src.layers.layer.Layer": Handling(_reduce_layer, (SavedLayer(),), fragile=True)}
