"""JAX's configuration, such as `jax_enable_x64`."""

from __future__ import annotations

from typing import Any

from colabguard.transfer.process_settings import Setting, Stage

_PLAIN = (bool, int, float, str, type(None))


def _read(jax: Any) -> dict[str, Any]:
    values = {name: getattr(value, "value", value) for name, value in jax.config.values.items()}  # of an enum
    return {name: value for name, value in values.items() if type(value) in _PLAIN}


def _write(jax: Any, name: str, value: Any) -> None:
    if name in jax.config.values:  # else a part of JAX defines it that this process has not imported
        jax.config.update(name, value)


SETTINGS = {"jax": Setting("JAX's configuration", "jax", _read, _write, Stage.FIRST)}
