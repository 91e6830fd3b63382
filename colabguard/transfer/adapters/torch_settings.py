"""torch's process-wide settings, for transfer/ambient.py."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from colabguard.transfer.adapters import device

_C: Any = torch._C


def _attribute(path: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    *parents, name = path.split(".")
    return (
        lambda: getattr(functools.reduce(getattr, parents, torch), name),
        lambda value: setattr(functools.reduce(getattr, parents, torch), name, value),
    )


def _default_device() -> str | None:
    # get_default_device() would make a tensor on it.
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else str(context.device)


def _raise_hook_counter(value: int) -> None:
    handle = torch.utils.hooks.RemovableHandle
    handle.next_id = max(handle.next_id, value)


_BACKEND_FLAGS = (
    "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32", "mkldnn.enabled",
    "mkldnn.deterministic", "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction", "quantized.engine",
)  # fmt: skip
# These come after the older flags, each of which sets several of them.
_PRECISIONS = (
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
)
_FLAGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (_default_device, torch.set_default_device),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "grad": (torch.is_grad_enabled, _C._set_grad_enabled),
    "anomaly": (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda value: torch.set_anomaly_enabled(*value),
    ),
    "deterministic": (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "printing": (
        lambda: dict(vars(torch._tensor_str.PRINT_OPTS)),
        lambda value: vars(torch._tensor_str.PRINT_OPTS).update(value),
    ),
    # Hooks are filed under this counter, so both sides must draw from one sequence.
    "hooks": (lambda: torch.utils.hooks.RemovableHandle.next_id, _raise_hook_counter),
    "fast attention": (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    "current device": (
        lambda: torch.cuda.current_device() if device.in_use() else 0,
        lambda index: torch.cuda.set_device(index),
    ),
    **{
        name: (
            getattr(torch.backends.cuda, f"{name}_enabled"),
            getattr(torch.backends.cuda, f"enable_{name}"),
        )
        for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
    },
    **{name: _attribute(f"backends.{name}") for name in (*_BACKEND_FLAGS, *_PRECISIONS)},
}


def read_flags(_: object) -> dict[str, Any]:
    values = {}
    for name, (read, _write) in _FLAGS.items():
        with contextlib.suppress(Exception):  # not in this version, or refused in this combination
            values[name] = read()
    return values


def write_flag(_: object, name: str, value: Any) -> None:
    _FLAGS[name][1](value)


def get_cpu_state() -> bytes:
    state = torch.get_rng_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def set_cpu_state(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8).clone())


def read_generators(_: object) -> dict[Any, Any]:
    return {"cpu": get_cpu_state(), **device.read_generators()}


def write_generator(_: object, key: Any, state: Any) -> None:
    if key == "cpu":
        set_cpu_state(state)
    else:
        device.write_generator(key, state)
