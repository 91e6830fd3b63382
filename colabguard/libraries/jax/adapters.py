"""JAX's arrays, which keep their 64 bits even where `jax_enable_x64` has not been set yet."""

from __future__ import annotations

import importlib
from typing import Any

from colabguard.transfer.adapters.instances import reduce_by_protocol
from colabguard.transfer.pickling.type_adapter import TypeAdapter, TypeSupport
from colabguard.transfer.pickling.writer import Writer


def with_64_bits(function: Any, arguments: tuple[Any, ...]) -> Any:
    jax = importlib.import_module("jax")
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        return function(*arguments)
    finally:
        jax.config.update("jax_enable_x64", before)


def _reduce_array(writer: Writer, array: Any) -> Any:
    return with_64_bits, reduce_by_protocol(writer, array)


_ARRAY = TypeAdapter(_reduce_array)
ADAPTERS = TypeSupport({f"jaxlib.{module}.ArrayImpl": _ARRAY for module in ("_jax", "xla_extension")})
