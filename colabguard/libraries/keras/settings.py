"""Keras' configuration, and the counters behind its names and seeds."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any

from colabguard.libraries.keras import compat
from colabguard.transfer.process_settings import Setting, Stage


def _read_counters(state: Any) -> dict[str, Any]:
    """Layers are named by counters (`dense_2`), and a model refuses two layers of one name."""
    generator = state.get_global_attribute("global_seed_generator")
    return {
        "names": dict(state.get_global_attribute("object_name_uids") or {}),
        "seed": state.get_global_attribute("global_random_seed"),
        "generator": generator and sys.modules["keras"].ops.convert_to_numpy(generator.state).tolist(),
    }


def _write_counter(state: Any, key: str, value: Any) -> None:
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


def _read_config(_: Any) -> dict[str, Any]:
    config = sys.modules["keras"].config
    values = {name: getattr(config, name)() for name in ("floatx", "epsilon", "image_data_format")}
    return values | {"dtype_policy": config.dtype_policy().name}


def _write_config(_: Any, key: str, value: Any) -> None:
    getattr(sys.modules["keras"].config, f"set_{key}")(value)


SETTINGS = {
    "keras": Setting("Keras' settings", compat.GLOBAL_STATE, _read_config, _write_config),
    "keras counters": Setting(
        "Keras' names and seeds", compat.GLOBAL_STATE, _read_counters, _write_counter, Stage.GENERATOR
    ),
}
