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

from colabguard.transfer.adapters import settings
from colabguard.transfer.adapters.settings import UNSET

Values = dict[str, dict[Any, Any]]
_NOT_FROM_ENVIRONMENT = ("CUDA_LAUNCH_BLOCKING", "PYTEST_CURRENT_TEST")


@dataclass(frozen=True)
class Setting:
    module: str  # it exists once this is imported
    read: Callable[[Any], dict[Any, Any]]
    write: Callable[[Any, Any, Any], object]


def _torch(name: str) -> Any:
    return lambda *args: getattr(
        importlib.import_module("colabguard.transfer.adapters.torch_settings"), name
    )(*args)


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
    "torch.random": Setting("torch", _torch("read_generators"), _torch("write_generator")),
}
LATE = {
    "shell": Setting("IPython", settings.read_shell, settings.write_shell),
    "torch": Setting("torch", _torch("read_flags"), _torch("write_flag")),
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
    **GENERATORS,
}
_ALL = EARLY | LATE


def is_in_use(name: str) -> bool:
    return _ALL[name].module in sys.modules


def capture(names: Iterable[str] = _ALL) -> Values:
    return {name: _ALL[name].read(sys.modules[_ALL[name].module]) for name in names if is_in_use(name)}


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


def apply(values: Values, names: Iterable[str], *, whole: bool = False) -> None:
    """Set what differs. With `whole`, `values` is a capture, and the libraries in it are imported."""
    for name in names:
        setting = _ALL[name]
        if name not in values or not (whole or setting.module in sys.modules):
            continue
        try:
            module = importlib.import_module(setting.module)
        except ImportError:
            continue
        current = {name: setting.read(module)}
        wanted = values[name] if whole else {**current[name], **values[name]}
        with warnings.catch_warnings() if name != "warnings" else contextlib.nullcontext():
            if name != "warnings":
                warnings.simplefilter("ignore")
            for key, value in difference(current, {name: wanted}).get(name, {}).items():
                with contextlib.suppress(Exception):  # one obsolete option must not stop the rest
                    setting.write(module, key, value)


_START_ONLY = re.compile(
    r"(CUDA|NVIDIA|CUBLAS|CUDNN|NCCL|OMP|GOMP|KMP|MKL|OPENBLAS|ATEN|ONEDNN|DNNL|PYTORCH|TORCH|TORCHDYNAMO"
    r"|HF|TRANSFORMERS|TF|JAX|XLA|KERAS)_.*"
)


def start_environment() -> dict[str, str]:
    """The variables that libraries read once, as they load. A change needs a new child."""
    environment = EARLY["environment"].read(os)
    set_by_imports = ("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "CUDA_MODULE_LOADING", "HF_TOKEN")
    return {k: v for k, v in environment.items() if _START_ONLY.fullmatch(k) and k not in set_by_imports}
