"""Child process: the native recorder, which sees every op on every thread and changes nothing."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from pathlib import Path
from typing import Any

import torch

from colabguard.libraries.torch.compat import address_of
from colabguard.native import build
from colabguard.rundir import ring
from colabguard.transfer.source.origins import OURS

_EXACT = (torch.Tensor, torch.nn.Parameter)


class NativeRecorder:
    """Writes ops to the ring from a C++ callback of torch's profiler."""

    def __init__(self, path: str, memory: mmap.mmap) -> None:
        self._memory = memory
        # PyDLL keeps the GIL: the calls are too short to be worth releasing it.
        library = ctypes.PyDLL(path)
        library.colabguard_ring_size.restype = ctypes.c_size_t
        if library.colabguard_ring_size() != ring.SIZE:
            raise OSError("the native recorder disagrees with the ring's format")
        pointer = ctypes.c_void_p
        self._enter, self.exit, self.enable = (
            library.colabguard_enter,
            library.colabguard_exit,
            library.colabguard_enable,
        )
        self._enter.argtypes = [pointer, ctypes.c_char_p, pointer, pointer, pointer, pointer]
        self.exit.argtypes, self.enable.argtypes = [pointer], [ctypes.c_bool]
        self._enter.restype = self.exit.restype = self.enable.restype = None
        self._scan = library.colabguard_may_be_nonfinite
        self._scan.argtypes, self._scan.restype = [pointer], ctypes.c_bool
        library.colabguard_start(pointer(ctypes.addressof(ctypes.c_char.from_buffer(memory))))

    def enter(self, module: Any, inputs: tuple[Any, ...]) -> None:
        """Pair with `exit(id(module))`."""
        name = type(module).__name__.encode()
        if len(inputs) == 1 and type(inputs[0]) is torch.Tensor:  # most calls, at half the cost
            self._enter(id(module), name, address_of(inputs[0]), None, None, None)
        else:
            found = [address_of(value) for value in inputs if type(value) in _EXACT]
            self._enter(id(module), name, *(*found, None, None, None, None)[:4])

    def may_be_nonfinite(self, tensor: torch.Tensor) -> bool:
        """False for a small float32 tensor on the CPU that is finite, at a tenth of an op's cost."""
        return bool(self._scan(address_of(tensor)))

    def start_cell(self) -> None:
        self.enable(True)

    def end_cell(self) -> None:
        """Our own work on the variables is none of the cell's."""
        self.enable(False)

    def before_backward(self, roots: Any) -> None:
        pass


def trial() -> None:
    """Run in a throwaway process: a build that disagrees with torch crashes here, not in a cell."""
    memory = mmap.mmap(-1, ring.SIZE)
    memory.write(ring.MAGIC)
    recorder = NativeRecorder(sys.argv[1], memory)
    torch.mm(torch.ones(2, 3, requires_grad=True), torch.ones(3, 5)).sum().backward()
    recorder.end_cell()
    assert any(op.name == "aten::mm" and op.shapes == [[2, 3], [3, 5]] for op in ring.recent(memory))
    os._exit(0)  # Python would unmap the ring before the thread lets go of its lane


def build_recorder(fallback: Path) -> Path:
    """Raises `Unavailable` if this machine cannot build it."""
    home = Path(torch.__file__).resolve().parent
    flags = [
        "-O3",
        "-std=c++20" if torch.__version__ >= "2.11" else "-std=c++17",
        "-DNDEBUG",  # without it, RecordFunction's layout disagrees with the library's
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-DBUILT_FOR={torch.version.git_version}",
        f"-I{home / 'include'}",
    ]
    libraries = [f"-L{home / 'lib'}", "-ltorch_cpu", "-lc10"]
    script = f"import sys; sys.path[0] = {str(Path(OURS).parent)!r}; from {__name__} import trial; trial()"
    return build(Path(__file__).with_name("recorder.cpp"), flags, libraries, fallback, script)
