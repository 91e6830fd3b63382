"""Settings of the process that a cell reads without naming them: generators, flags, the environment.

Each setting is a dict of plain values. Only the keys that differ are ever set.
"""

from __future__ import annotations

import contextlib
import decimal
import importlib
import logging
import os
import pickle
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from IPython.core.getipython import get_ipython

from colabguard.transfer.places import KERNEL_LOGGERS

Values = dict[str, dict[Any, Any]]
UNSET = "\0unset"
_NOT_FROM_ENVIRONMENT = ("CUDA_LAUNCH_BLOCKING", "PYTEST_CURRENT_TEST")


@dataclass(frozen=True)
class Setting:
    module: str  # it exists once this is imported
    read: Callable[[Any], dict[Any, Any]]
    write: Callable[[Any, Any, Any], object]


def _write_environment(os: Any, key: str, value: str) -> None:
    if value == UNSET:
        os.environ.pop(key, None)
    else:
        os.environ[key] = value


def _read_process(sys: Any) -> dict[str, Any]:
    values = {"path": list(sys.path), "argv": list(sys.argv), "recursion": sys.getrecursionlimit()}
    with contextlib.suppress(OSError):  # the folder may have been deleted
        values["cwd"] = os.getcwd()
    return values


def _write_process(sys: Any, key: str, value: Any) -> None:
    if key == "cwd":
        os.chdir(value)
    elif key == "recursion":
        sys.setrecursionlimit(value)
    else:
        getattr(sys, key)[:] = value


def _read_filters(warnings: Any) -> dict[str, Any]:
    return {
        "filters": [
            (action, message, category.__module__, category.__qualname__, module, line)
            for action, message, category, module, line in warnings.filters
        ]
    }


def _write_filters(_: Any, key: str, filters: list[tuple[Any, ...]]) -> None:
    def category(module: str, name: str) -> type:
        # A stand-in keeps the filter's place without importing its library.
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        return found if isinstance(found, type) else type(name, (Warning,), {"__module__": module})

    warnings.resetwarnings()
    warnings.filters.extend(  # type: ignore[attr-defined]
        (action, message, category(*names), module, line) for action, message, *names, module, line in filters
    )


def _read_loggers(_: Any) -> dict[Any, Any]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {None: logging.root.manager.disable} | {
        name: (logger.level, logger.propagate, logger.disabled)
        for name, logger in loggers.items()
        if isinstance(logger, logging.Logger) and not name.startswith(KERNEL_LOGGERS)
    }


def _write_logger(_: Any, name: str | None, value: Any) -> None:
    if name is None:
        logging.disable(value)
    elif not name or name in logging.root.manager.loggerDict or value != (logging.NOTSET, True, False):
        logger = logging.getLogger(name)
        level, logger.propagate, logger.disabled = value
        logger.setLevel(level)


def _read_shell(_: Any) -> dict[Any, Any]:
    shell: Any = get_ipython()
    if shell is None:
        return {}
    extensions = shell.extension_manager.loaded - {"colabguard", "autoreload", "storemagic"}
    return {
        "interactivity": shell.ast_node_interactivity,
        "xmode": shell.InteractiveTB.mode,
        "precision": shell.display_formatter.formatters["text/plain"].float_precision,
        **{("extension", name): True for name in extensions},
    }


def _write_shell(_: Any, key: Any, value: Any) -> None:
    shell: Any = get_ipython()
    if key == "interactivity":
        shell.ast_node_interactivity = value
    elif key == "xmode":
        shell.InteractiveTB.set_mode(value)
    elif key == "precision":
        shell.display_formatter.formatters["text/plain"].float_precision = value
    else:
        shell.extension_manager.load_extension(key[1])


def _read_numpy(numpy: Any) -> dict[Any, Any]:
    printing = {key: value for key, value in numpy.get_printoptions().items() if key != "override_repr"}
    return {"errors": numpy.geterr(), "printing": printing}


def _read_pandas(pandas: Any) -> dict[str, Any]:
    config = sys.modules["pandas._config.config"]
    values = {}
    for name in config._registered_options.keys() - config._deprecated_options.keys():
        values[name] = config._global_config
        for part in name.split("."):
            values[name] = values[name][part]
    return values


def _read_rc(matplotlib: Any) -> dict[str, Any]:
    # Each kernel's inline backend sets "interactive" for itself, and shows no figure without it.
    values = {key: value for key, value in dict.items(matplotlib.rcParams) if key != "interactive"}
    if not isinstance(values.get("backend"), str):
        values.pop("backend", None)
    return values


def _write_rc(matplotlib: Any, key: str, value: Any) -> None:
    if key == "backend":
        matplotlib.use(value)
    else:
        dict.__setitem__(matplotlib.rcParams, key, value)


def _write_figure_formats(module: Any, key: str, value: Any) -> None:
    setattr(module.InlineBackend.instance(parent=get_ipython()), key, value)


def _read_figure_formats(module: Any) -> dict[str, Any]:
    if not module.InlineBackend.initialized():
        return {}
    return {
        key: getattr(module.InlineBackend.instance(), key)
        for key in ("figure_formats", "print_figure_kwargs")
    }


def _torch(name: str) -> Any:
    return lambda *args: getattr(
        importlib.import_module("colabguard.transfer.adapters.torch_settings"), name
    )(*args)


# Imports depend on these, so they are set before anything is unpickled.
EARLY = {
    "environment": Setting(
        "os",
        lambda os: {key: value for key, value in os.environ.items() if key not in _NOT_FROM_ENVIRONMENT},
        _write_environment,
    ),
    "process": Setting("sys", _read_process, _write_process),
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
    "shell": Setting("IPython", _read_shell, _write_shell),
    "torch": Setting("torch", _torch("read_flags"), _torch("write_flag")),
    "numpy": Setting(
        "numpy",
        _read_numpy,
        lambda numpy, key, value: (numpy.seterr if key == "errors" else numpy.set_printoptions)(**value),
    ),
    "pandas": Setting("pandas", _read_pandas, lambda pandas, key, value: pandas.set_option(key, value)),
    "matplotlib": Setting("matplotlib", _read_rc, _write_rc),
    "figures": Setting("matplotlib_inline.config", _read_figure_formats, _write_figure_formats),
    "decimal": Setting(
        "decimal",
        lambda _: {"prec": decimal.getcontext().prec, "rounding": decimal.getcontext().rounding},
        lambda _, key, value: setattr(decimal.getcontext(), key, value),
    ),
    "warnings": Setting("warnings", _read_filters, _write_filters),
    "logging": Setting("logging", _read_loggers, _write_logger),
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
