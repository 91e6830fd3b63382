"""Importing this gives torch the device "sim": a simulated GPU for a machine that has none.

It is a real back end, with its own storages, copies to the host, generator and autograd thread. Its
kernels are the CPU's, and it has no streams and no second device. Processes that have the same empty folder
in SIMULATED_GPU share SIMULATED_GPU_MB of memory. With SIMULATED_GPU_CACHE, its allocator caches as CUDA's
does. The first import builds it, in about 30 s.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch


def _build():
    source, home = Path(__file__).with_name("device.cpp"), Path(torch.__file__).resolve().parent
    key = hashlib.sha1(source.read_bytes() + f"{home}{torch.__version__}".encode()).hexdigest()[:12]
    library = Path(tempfile.gettempdir(), f"simulated-gpu-{key}.so")
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            flags = ["-std=c++20", "-shared", "-fPIC", "-DNDEBUG", f"-I{home}/include", f"-L{home}/lib"]
            subprocess.run(["g++", source, *flags, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
            partial.replace(library)
    return library


def _start():
    native = ctypes.CDLL(str(_build()))
    capacity = int(os.environ.get("SIMULATED_GPU_MB", "256")) << 20
    native.sim_start(os.fsencode(os.environ["SIMULATED_GPU"]), ctypes.c_int64(capacity))
    for name in ("allocated", "held", "held_by_all", "bytes_to_host", "reads", "take_peak"):
        getattr(native, f"sim_{name}").restype = ctypes.c_int64
    native.sim_empty_cache.restype = None
    native.sim_error.restype = ctypes.c_char_p

    def synchronize(device=None):
        if error := native.sim_error():
            raise RuntimeError(f"CUDA error: {error.decode()}")

    def get_rng_state(device=None):
        state = torch.empty_like(torch.get_rng_state())
        native.sim_copy_state(ctypes.c_void_p(state.data_ptr()), False)
        return state

    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        device=contextlib.nullcontext,
        get_device_name=lambda device=None: "Simulated GPU",
        synchronize=synchronize,
        empty_cache=lambda: native.sim_empty_cache(),
        manual_seed_all=lambda seed: native.sim_seed(ctypes.c_uint64(seed)),
        get_rng_state=get_rng_state,
        set_rng_state=lambda state, device=None: native.sim_copy_state(
            ctypes.c_void_p(state.data_ptr()), True
        ),
        memory_allocated=lambda device=None: native.sim_allocated(),
        memory_reserved=lambda device=None: native.sim_held(),
        mem_get_info=lambda device=None: (capacity - native.sim_held_by_all(), capacity),
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,
        # What only a simulation can tell.
        bytes_to_host=lambda: native.sim_bytes_to_host(),
        reads=lambda: native.sim_reads(),  # each would wait for a real device
        take_peak=lambda: native.sim_take_peak(),  # of all processes, at this one's allocations
    )
    return module


if "torch.sim" not in sys.modules:
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _start())
