"""Settings of the process that a cell reads without naming them: generators, flags, the environment.

Each setting is a dict of plain values. Only the keys that differ are ever set.
"""

from __future__ import annotations

import contextlib
import decimal
import importlib
import os
import pickle
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from colabguard.model.errors import describe
from colabguard.transfer.adapters import settings
from colabguard.transfer.adapters.settings import UNSET

Values = dict[str, dict[Any, Any]]
_NOT_FROM_ENVIRONMENT = ("CUDA_LAUNCH_BLOCKING", "PYTEST_CURRENT_TEST")


@dataclass(frozen=True)
class Setting:
    module: str  # it exists once this is imported
    read: Callable[[Any], dict[Any, Any]]
    write: Callable[[Any, Any, Any], object]
    title: str = ""  # set if the user is told when it fails to cross
    flush: Callable[[Any], None] | None = None  # before the other process takes over


def _in(adapter: str, name: str) -> Any:
    """A function of an adapter that is imported on first need."""
    return lambda *args: getattr(importlib.import_module(f"colabguard.transfer.adapters.{adapter}"), name)(
        *args
    )


_KERAS = "keras.src.backend.common.global_state"

# Imports depend on these, so they are set before anything is unpickled.
EARLY = {
    "environment": Setting(
        "os",
        lambda os: {key: value for key, value in os.environ.items() if key not in _NOT_FROM_ENVIRONMENT},
        settings.write_environment,
    ),
    "process": Setting("sys", settings.read_process, settings.write_process),
}
GENERATORS = {
    "random": Setting(
        "random", lambda _: {"": random.getstate()}, lambda _, key, state: random.setstate(state)
    ),
    "numpy.random": Setting(
        "numpy.random",
        lambda module: {"": pickle.dumps(module.get_state(legacy=False))},
        lambda module, key, state: module.set_state(pickle.loads(state)),
    ),
    "torch.random": Setting(
        "torch", _in("torch_settings", "read_generators"), _in("torch_settings", "write_generator")
    ),
    "keras counters": Setting(
        _KERAS, _in("keras", "read_counters"), _in("keras", "write_counter"), "Keras' names and seeds"
    ),
}
LATE = {
    "shell": Setting("IPython", settings.read_shell, settings.write_shell),
    "torch": Setting("torch", _in("torch_settings", "read_flags"), _in("torch_settings", "write_flag")),
    "numpy": Setting(
        "numpy",
        settings.read_numpy,
        lambda numpy, key, value: (numpy.seterr if key == "errors" else numpy.set_printoptions)(**value),
    ),
    "pandas": Setting(
        "pandas", settings.read_pandas, lambda pandas, key, value: pandas.set_option(key, value)
    ),
    "pandas progress": Setting("pandas", settings.read_pandas_progress, settings.write_pandas_progress),
    "sklearn": Setting(
        "sklearn",
        lambda sklearn: sklearn.get_config(),
        lambda sklearn, key, value: sklearn.set_config(**{key: value}),
    ),
    "matplotlib": Setting("matplotlib", settings.read_rc, settings.write_rc),
    "figures": Setting(
        "matplotlib_inline.config", settings.read_figure_formats, settings.write_figure_formats
    ),
    "decimal": Setting(
        "decimal",
        lambda _: {"prec": decimal.getcontext().prec, "rounding": decimal.getcontext().rounding},
        lambda _, key, value: setattr(decimal.getcontext(), key, value),
    ),
    "warnings": Setting("warnings", settings.read_filters, settings.write_filters),
    "logging": Setting("logging", settings.read_loggers, settings.write_logger),
    "keras": Setting(_KERAS, _in("keras", "read_config"), _in("keras", "write_config"), "Keras' settings"),
    "accelerate": Setting(
        "accelerate.state",
        _in("accelerate", "read_state"),
        _in("accelerate", "write_state"),
        "The state of accelerate",
    ),
    "mlflow": Setting(
        "mlflow.tracking.fluent",
        _in("mlflow", "read_state"),
        _in("mlflow", "write_state"),
        "The MLflow run",
        _in("mlflow", "flush"),
    ),
    "wandb": Setting(
        "wandb.sdk.wandb_run",
        _in("wandb", "read_state"),
        _in("wandb", "write_state"),
        "The W&B run",
        _in("wandb", "flush"),
    ),
    **GENERATORS,
}
_ALL = EARLY | LATE


def is_in_use(name: str) -> bool:
    return _ALL[name].module in sys.modules


def hand_over(problems: list[str]) -> Values:
    """A capture for the other process, which may then go on logging where this one has left off."""
    for name, setting in _ALL.items():
        if setting.flush and is_in_use(name):
            try:
                setting.flush(sys.modules[setting.module])
            except Exception as error:
                problems.append(_problem(setting, error))
    return capture(problems=problems)


def capture(names: Iterable[str] = _ALL, problems: list[str] | None = None) -> Values:
    values = {}
    for name in filter(is_in_use, names):
        setting = _ALL[name]
        try:
            values[name] = setting.read(sys.modules[setting.module])
        except Exception as error:
            if not setting.title:
                raise
            if problems is not None:
                problems.append(_problem(setting, error))
    return values


def _problem(setting: Setting, error: Exception) -> str:
    return f"{setting.title} could not cross between the notebook and the guarded cell ({describe(error)})."


def _differ(old: object, new: object) -> bool:
    try:
        return old is not new and bool(old != new)
    except Exception:
        return True


def difference(before: Values, after: Values) -> Values:
    changes: Values = {}
    for name, values in after.items():
        old = before.get(name, {})
        changed = {key: value for key, value in values.items() if _differ(old.get(key, UNSET), value)}
        if name == "environment":
            changed |= dict.fromkeys(old.keys() - values.keys(), UNSET)
        if changed:
            changes[name] = changed
    return changes


def apply(values: Values, names: Iterable[str], *, whole: bool = False) -> list[str]:
    """Set what differs, and return what to tell the user.

    With `whole`, `values` is a capture, and the libraries in it are imported.
    """
    problems: list[str] = []
    for name in names:
        setting = _ALL[name]
        if name not in values or not (whole or setting.module in sys.modules):
            continue
        try:
            module = importlib.import_module(setting.module)
        except ImportError:
            continue
        if not (current := capture([name], problems)):
            continue
        wanted = values[name] if whole else {**current[name], **values[name]}
        with warnings.catch_warnings() if name != "warnings" else contextlib.nullcontext():
            if name != "warnings":
                warnings.simplefilter("ignore")
            for key, value in difference(current, {name: wanted}).get(name, {}).items():
                try:
                    setting.write(module, key, value)
                except Exception as error:
                    if setting.title:  # of the others, one obsolete option must not stop the rest
                        problems.append(_problem(setting, error))
                        break
    return problems


_START_ONLY = re.compile(
    r"(CUDA|NVIDIA|CUBLAS|CUDNN|NCCL|OMP|GOMP|KMP|MKL|OPENBLAS|ATEN|ONEDNN|DNNL|PYTORCH|TORCH|TORCHDYNAMO"
    r"|HF|TRANSFORMERS|TF|JAX|XLA|KERAS)_.*"
)


def start_environment() -> dict[str, str]:
    """The variables that libraries read once, as they load. A change needs a new child."""
    environment = EARLY["environment"].read(os)
    set_by_imports = ("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "CUDA_MODULE_LOADING", "HF_TOKEN")
    return {k: v for k, v in environment.items() if _START_ONLY.fullmatch(k) and k not in set_by_imports}
