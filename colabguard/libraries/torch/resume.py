"""Child process: models, generators and loaders, in a loop that is resumed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from colabguard.child.resume.support import ResumeSupport
from colabguard.libraries.torch import compat, skipping
from colabguard.libraries.torch.settings import get_cpu_state, set_cpu_state
from colabguard.libraries.torch.values import is_dense

_SAMPLERS = (
    "torch.utils.data.sampler",
    "torch.utils.data.distributed",
)  # the user's own may shuffle to count


def _is_wrapped_loader(value: Any) -> bool:
    """By accelerate, whose class only poses as torch's."""
    return type(value).__name__ == "DataLoaderShard"


class TorchLoops(ResumeSupport):
    """Resumes loops that train with torch."""

    def is_trained(self, value: Any) -> bool:
        return issubclass(type(value), torch.nn.Module | torch.optim.Optimizer)

    def layers(self, value: Any) -> list[Any] | None:
        return list(value.modules()) if issubclass(type(value), torch.nn.Module) else None

    def generator_state(self, value: Any) -> Any:
        return value.get_state() if type(value) is torch.Generator else None

    def set_generator_state(self, generator: Any, state: Any) -> None:
        generator.set_state(state)

    def is_loader(self, value: Any) -> bool:
        return issubclass(type(value), torch.utils.data.DataLoader) or _is_wrapped_loader(value)

    def length(self, value: Any) -> int | None:
        if type(value) is torch.Tensor:
            return value.shape[0] if value.ndim else None
        batches = vars(value).get("batch_sampler") if self.is_loader(value) else None
        is_torchs = (
            type(batches) is torch.utils.data.BatchSampler and type(batches.sampler).__module__ in _SAMPLERS
        )
        return len(batches) if batches is not None and is_torchs else None

    def has_no_workers_yet(self, loader: Any) -> bool:
        return vars(loader).get(compat.LOADER_WORKERS, ...) is None

    def drop_workers(self, loader: Any) -> None:
        setattr(loader, compat.LOADER_WORKERS, None)

    def skip_loading(self, loader: Any, count: int, *, draws_itself: bool) -> Callable[[], object] | None:
        return None if draws_itself and loader.num_workers else skipping.skip_loading(loader, count)

    def copy_of_array(self, value: Any, largest: int) -> Any:
        is_data = is_dense(value) and not value.requires_grad
        return value.clone() if is_data and value.nbytes <= largest else None

    def may_enter_again(self, maker: str) -> bool:
        return maker.startswith("torch.") and not maker.endswith(".fork_rng")

    def shuffling_generator(self) -> tuple[Callable[[], bytes], Callable[[bytes], None]]:
        return get_cpu_state, set_cpu_state


RESUME = TorchLoops()
