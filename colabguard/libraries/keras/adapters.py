"""Keras' layers and models, which cross by being saved and loaded."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from colabguard.libraries.keras import compat
from colabguard.transfer.adapters.instances import State
from colabguard.transfer.pickling.type_adapter import TypeAdapter, TypeSupport, object_may_refuse
from colabguard.transfer.pickling.writer import Writer


def _recipe(layer: Any) -> tuple[Any, tuple[Any, ...]]:
    """Keras' own, plus what it leaves out: the notebook's classes, and where dropout's seeds have got to."""
    classes = {type(part) for part in compat.all_layers(layer) if type(part).__module__ == "__main__"}
    seeds = [sys.modules["keras"].ops.convert_to_numpy(state).tolist() for state in compat.seed_states(layer)]
    with object_may_refuse():
        saved = layer.__reduce__()
    return load_layer, (*saved, sorted(classes, key=lambda cls: cls.__name__), seeds)


def load_layer(load: Any, arguments: tuple[Any, ...], classes: list[type], seeds: list[Any]) -> Any:
    with importlib.import_module("keras").saving.custom_object_scope({cls.__name__: cls for cls in classes}):
        layer = load(*arguments)
    for state, seed in zip(compat.seed_states(layer), seeds, strict=True):
        state.assign(seed)
    return layer


class SavedLayer(State):
    """A layer or a model. It is updated by taking over the attributes of a loaded copy."""

    def parts(self, obj: Any) -> tuple[Any, Any]:
        return (*_recipe(obj), None, None), None


def _reduce_layer(writer: Writer, layer: Any) -> Any:
    if writer.direction in ("in", "back", "checkpoint"):
        _note_shared_parts(writer, layer)
    return _recipe(layer)


def _note_shared_parts(writer: Writer, layer: Any) -> None:
    """Each model is saved and loaded on its own, so a layer or an optimizer that it shares becomes two."""
    weights, kind = set(map(id, layer.weights)), sys.modules["keras"].Layer
    optimizer = getattr(layer, "optimizer", None) or layer
    sharers = {
        name: held
        for name, held in writer.namespace.variables().items()
        if held is optimizer
        or (issubclass(type(held), kind) and not weights.isdisjoint(map(id, held.weights)))
    }
    if any(held is not layer for held in sharers.values()):
        writer.notes.append(
            f"Keras objects that are shared through {', '.join(f'`{name}`' for name in sharers)} become "
            "separate copies when they cross. Reach them through one model, as in `model.layers[0]` or "
            "`model.optimizer`."
        )


ADAPTERS = TypeSupport({compat.LAYER_CLASS: TypeAdapter(_reduce_layer, (SavedLayer(),), fragile=True)})
