"""Private names of TensorFlow."""

from __future__ import annotations

from typing import Any

VARIABLE_CLASS = "tensorflow.python.ops.resource_variable_ops.ResourceVariable"
DEFAULT_STRATEGY_CLASS = "tensorflow.python.distribute.distribute_lib._DefaultDistributionStrategy"
STATIC_TABLE_CLASS = "tensorflow.python.ops.lookup_ops.StaticHashTable"
MUTABLE_TABLE_CLASS = "tensorflow.python.ops.lookup_ops.MutableHashTable"
CONTEXT = "tensorflow.python.eager.context"


def default_of(table: Any) -> Any:
    """Return what a lookup table gives for a key that it lacks."""
    return table._default_value.numpy()


def initializer_of(table: Any) -> Any:
    return table._initializer


def read_seed(module: Any) -> tuple[int, Any] | None:
    """Return the global seed, and the state of the generator that gives each operation its own."""
    context = module.context_safe()
    return None if context is None or context._seed is None else (context._seed, context._rng.getstate())


def write_seed(module: Any, seed: tuple[int, Any] | None) -> None:
    module.set_global_seed(seed and seed[0])
    if seed:
        module.context()._rng.setstate(seed[1])
