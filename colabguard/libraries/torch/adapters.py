"""Modules, optimizers, schedulers, scalers and loaders, and the table of all of torch's adapters.

torch's own `__getstate__` methods are written for checkpoints. They drop hooks, the scheduler's
patch of `optimizer.step` and a scaler's current scale, so these cross by their raw attributes.
"""

from __future__ import annotations

from typing import Any

from colabguard.libraries.torch import compat
from colabguard.libraries.torch.compiled import COMPILED_MODULE_ADAPTER, reduce_compiled
from colabguard.libraries.torch.tensors import TENSOR_ADAPTERS, storage_of
from colabguard.transfer.adapters.instances import (
    new,
    raw_unless_customised,
    shared_or_copied,
)
from colabguard.transfer.pickling.components import Attributes, own_dict
from colabguard.transfer.pickling.type_adapter import PROCESS_BOUND, TypeSupport


def new_optimizer(cls: Any) -> Any:
    optimizer = new(cls)
    compat.enable_step_hooks(optimizer)
    return optimizer


class ScalerAttributes(Attributes):
    """Between `step` and `update`, a scaler files its optimizers under their ids."""

    def content(self, obj: Any) -> Any:
        content = super().content(obj)
        if states := content.get(compat.SCALER_STATES):
            content[compat.SCALER_STATES] = type(states)(states.default_factory)
        return content


class LoaderAttributes(Attributes):
    """The attributes of a `DataLoader`."""

    def local(self, obj: Any) -> dict[str, Any]:
        return {
            compat.LOADER_WORKERS: None
            if own_dict(obj).get(compat.LOADER_WORKERS) is None
            else compat.IdleWorkers()
        }


ADAPTERS = TypeSupport(
    {
        **TENSOR_ADAPTERS,
        "torch.nn.modules.module.Module": raw_unless_customised(),
        compat.WRAPPED_HOOK: raw_unless_customised(),
        "torch.utils.hooks.RemovableHandle": raw_unless_customised(),
        "torch.optim.optimizer.Optimizer": raw_unless_customised(make=new_optimizer),
        "torch.amp.grad_scaler.GradScaler": raw_unless_customised(ScalerAttributes()),
        "torch.utils.data.dataloader.DataLoader": raw_unless_customised(LoaderAttributes()),
        compat.LOADER_ITERATOR: PROCESS_BOUND,
        compat.COMPILED_MODULE: COMPILED_MODULE_ADAPTER,
        compat.SCRIPT_MODULE: PROCESS_BOUND,
        compat.GENERATOR: shared_or_copied("torch", "default_generator"),
    },
    links={"storage": lambda tensor, _: storage_of(tensor)},
    unspoken=compat.MODULE_TABLES,
    reduce_function=reduce_compiled,
    global_hooks=compat.global_hooks,
    patches_lazily=("torch",),
    pickles_for_checkpoints=("torch",),
)
