"""A simulated GPU, for a cell to install. Its kernels are the CPU's, but they fail as CUDA's do."""

import os

import torch

ASSERT = (
    "Loss.cu:250: nll_loss_forward: block: [0,0,0], thread: "
    "[{},0,0] Assertion `t >= 0 && t < n_classes` failed.\n"
)


class AcceleratorError(RuntimeError):
    pass


def _dead(*args, **kwargs):
    raise AcceleratorError("CUDA error: device-side assert triggered")


def fail(message="CUDA error: device-side assert triggered", threads=2000):
    """The process lives on, shapes stay readable, and every read of a value fails."""
    os.write(2, "".join(map(ASSERT.format, range(threads))).encode())
    torch.cuda.is_initialized = lambda: True
    torch.cuda.synchronize = _dead
    for name in ("item", "cpu", "tolist", "numpy", "__repr__", "__reduce_ex__", "untyped_storage"):
        setattr(torch.Tensor, name, _dead)
    raise AcceleratorError(message)


def cross_entropy(logits, labels):
    try:
        return torch.nn.functional.cross_entropy(logits, labels)
    except IndexError:
        pass
    return fail("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`")
