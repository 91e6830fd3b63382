"""Private names of Lightning."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

METRICS_BY_ID = "_metric_attributes"  # an attribute of a LightningModule
FIT = "_fit_impl"  # the method of a Trainer that `fit` calls, within its handling of errors
# The methods of each loop that start it, or an epoch, from the beginning.
STARTS_OF_FIT_LOOP = ("setup_data", "reset", "on_run_start", "on_advance_start")
STARTS_OF_EPOCH_LOOP = ("reset", "on_run_start")


def fetcher_class(package: ModuleType) -> Any:
    """Return the class of the iterator from which the loops draw their batches."""
    return sys.modules[f"{package.__name__}.loops.fetchers"]._PrefetchDataFetcher


def training_fetcher(trainer: Any) -> Any:
    return trainer.fit_loop._data_fetcher


def batches_that_stepped(trainer: Any) -> int:
    """Return the number of batches after which the optimizers stepped.

    Unlike `global_step`, this counts the steps of several optimizers as one.
    """
    count: int = trainer.fit_loop.epoch_loop._batches_that_stepped
    return count


def run_fit_loop(trainer: Any, package: ModuleType) -> None:
    """Do what `fit` does after its set-up, and redo the part of the set-up that belongs to the process."""
    hooks = sys.modules[f"{package.__name__}.trainer.call"]
    trainer.strategy.setup_environment()
    trainer._signal_connector.register_signal_handlers()
    with sys.modules["torch"].autograd.set_detect_anomaly(trainer._detect_anomaly):
        trainer.fit_loop.run()
    trainer._teardown()
    for tell in (hooks._call_callback_hooks, hooks._call_lightning_module_hook):
        tell(trainer, "on_fit_end")
    hooks._call_teardown_hook(trainer)
    trainer.state.status = type(trainer.state.status).FINISHED
    trainer.state.stage = None
