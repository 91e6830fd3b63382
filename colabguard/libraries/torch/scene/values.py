"""Child process: describe tensors, running modules and a loader's failures."""

from __future__ import annotations

from types import FrameType
from typing import Any, TypeGuard

import torch

from colabguard.code import frames
from colabguard.compat.frames import variables_of
from colabguard.libraries.torch import compat
from colabguard.libraries.torch.crossing.storage_users import kept_by, nodes_behind
from colabguard.libraries.torch.scene import culprits
from colabguard.libraries.torch.scene.culprits import being_called
from colabguard.model.report import Variable
from colabguard.plugins.values import MOST_SCANNED, Culprit, ValueSupport, Weight, WorkerFailure, as_number
from colabguard.rundir.ring import short_dtype

_MOST_NODES = 2000
_PER_NODE = 500  # bytes


def _graph(tensor: Any) -> tuple[int, int]:
    """Return the number of nodes in a tensor's autograd graph, and the bytes that they keep."""
    nodes = list(nodes_behind([tensor], _MOST_NODES))
    kept = (
        saved for node in nodes for saved in kept_by(node) if type(saved) is torch.Tensor and is_dense(saved)
    )
    return len(nodes), sum({saved.data_ptr(): saved.nbytes for saved in kept}.values())


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    """Return whether the value is a tensor whose elements lie in one block of memory."""
    tensor: Any = value
    return (
        issubclass(type(value), torch.Tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested)
    )


class Tensors(ValueSupport):
    """Describes tensors."""

    def weigh(self, value: Any) -> Weight | None:
        if not (is_dense(value) and type(value).__module__.startswith("torch")):
            return None
        nodes, saved = _graph(value) if value.grad_fn is not None else (0, 0)
        return Weight(value.nbytes + saved + _PER_NODE * nodes, nodes)

    def sample(self, value: Any) -> object | None:
        return value.reshape(-1)[:: 1 + value.numel() // 1000].tolist() if is_dense(value) else None

    def describe(self, name: str, value: Any) -> Variable | None:
        if not issubclass(type(value), torch.Tensor):
            return None
        with compat.without_function_modes():
            if value.is_nested or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return Variable(name, type(value).__name__)
            dtype = str(value.dtype).removeprefix("torch.")
            is_sparse = value.layout is not torch.strided
            return Variable(
                name,
                "sparse" if is_sparse else "",
                short_dtype(dtype),
                list(torch.Tensor.size(value)),
                0 if is_sparse else torch.Tensor.numel(value) * value.dtype.itemsize,
                "" if value.is_cpu else f"on {value.device}",
                is_sparse=is_sparse,
            )

    def first_nonfinite(self, value: Any, *, on_devices: bool) -> tuple[list[int], float] | None:
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or not is_dense(value):
            return None
        if not (
            value.is_floating_point() and (value.is_cpu or on_devices) and 0 < value.numel() <= MOST_SCANNED
        ):
            return None
        if not on_devices:
            torch.set_num_threads(1)  # a dying process is read in a copy, which has no others
        with compat.without_function_modes():
            bad = (value.detach().isnan() | value.detach().isposinf()).flatten()  # masks hold -inf on purpose
            if not bad.any():
                return None
            index = [int(each) for each in torch.unravel_index(bad.to(torch.uint8).argmax(), value.shape)]
            return index, float(value.detach()[tuple(index)])

    def running_modules(self, stack: list[FrameType]) -> list[list[str]]:
        return [[type(module).__name__, path] for path, module in being_called(stack)]

    def sample_being_loaded(self, stack: list[FrameType]) -> tuple[object, int] | None:
        is_fetching = False
        for frame in stack:
            code = frame.f_code
            is_fetching |= code.co_name == "fetch" and "/torch/utils/data/" in code.co_filename
            if code.co_name == "__getitem__" and code.co_argcount == 2:
                dataset, index = map(variables_of(frame).get, code.co_varnames[:2])
                number = index if type(index) is int else as_number(index)
                if type(number) is int and (
                    is_fetching or issubclass(type(dataset), torch.utils.data.Dataset)
                ):
                    return dataset, number
        return None

    def in_worker(self, error: BaseException) -> WorkerFailure | None:
        raising = [entry.tb_frame for entry in frames.walk(error.__traceback__)][-1:]
        wrappers = (variables_of(frame).get("self") for frame in raising if frame.f_code.co_name == "reraise")
        return next(
            (
                vars(each).get("failure")
                for each in wrappers
                if type(each) is compat.exception_wrapper_class()
            ),
            None,
        )

    def culprit(self, error: BaseException) -> Culprit | None:
        return culprits.from_traceback(error)


VALUES = Tensors()
