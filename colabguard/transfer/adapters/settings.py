"""How the settings of Python, IPython and the common libraries are read and set, for transfer/ambient.py."""

from __future__ import annotations
import __future__

import contextlib
import inspect
import logging
import os
import sys
import warnings
from typing import Any

from IPython.core.getipython import get_ipython

from colabguard.transfer.facets import KEYS
from colabguard.transfer.places import KERNEL_LOGGERS

UNSET = "\0unset"


def write_environment(os: Any, key: str, value: str) -> None:
    if value == UNSET:
        os.environ.pop(key, None)
    else:
        os.environ[key] = value


def read_process(sys: Any) -> dict[str, Any]:
    values = {"path": list(sys.path), "argv": list(sys.argv), "recursion": sys.getrecursionlimit()}
    with contextlib.suppress(OSError):  # the folder may have been deleted
        values["cwd"] = os.getcwd()
    return values


def write_process(sys: Any, key: str, value: Any) -> None:
    if key == "cwd":
        os.chdir(value)
    elif key == "recursion":
        sys.setrecursionlimit(value)
    else:
        getattr(sys, key)[:] = value


def read_filters(warnings: Any) -> dict[str, Any]:
    return {
        "filters": [
            (action, message, category.__module__, category.__qualname__, module, line)
            for action, message, category, module, line in warnings.filters
        ]
    }


def write_filters(_: Any, key: str, filters: list[tuple[Any, ...]]) -> None:
    def category(module: str, name: str) -> type:
        # A stand-in keeps the filter's place without importing its library.
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        return found if isinstance(found, type) else type(name, (Warning,), {"__module__": module})

    warnings.resetwarnings()
    warnings.filters.extend(  # type: ignore[attr-defined]
        (action, message, category(*names), module, line) for action, message, *names, module, line in filters
    )


def read_loggers(_: Any) -> dict[Any, Any]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {None: logging.root.manager.disable} | {
        name: (logger.level, logger.propagate, logger.disabled)
        for name, logger in loggers.items()
        if isinstance(logger, logging.Logger) and not name.startswith(KERNEL_LOGGERS)
    }


def write_logger(_: Any, name: str | None, value: Any) -> None:
    if name is None:
        logging.disable(value)
    elif not name or name in logging.root.manager.loggerDict or value != (logging.NOTSET, True, False):
        logger = logging.getLogger(name)
        level, logger.propagate, logger.disabled = value
        logger.setLevel(level)


def read_shell(_: Any) -> dict[Any, Any]:
    shell: Any = get_ipython()
    if shell is None:
        return {}
    extensions = shell.extension_manager.loaded - {"colabguard", "autoreload", "storemagic"}
    return {
        "interactivity": shell.ast_node_interactivity,
        "xmode": shell.InteractiveTB.mode,
        "future": shell.compile.flags & __future__.annotations.compiler_flag,
        "precision": shell.display_formatter.formatters["text/plain"].float_precision,
        **{("extension", name): True for name in extensions},
    }


def write_shell(_: Any, key: Any, value: Any) -> None:
    shell: Any = get_ipython()
    if key == "interactivity":
        shell.ast_node_interactivity = value
    elif key == "future":
        shell.compile.flags = shell.compile.flags & ~__future__.annotations.compiler_flag | value
    elif key == "xmode":
        shell.InteractiveTB.set_mode(value)
    elif key == "precision":
        shell.display_formatter.formatters["text/plain"].float_precision = value
    else:
        shell.extension_manager.load_extension(key[1])


def read_numpy(numpy: Any) -> dict[Any, Any]:
    printing = {key: value for key, value in numpy.get_printoptions().items() if key != "override_repr"}
    return {"errors": numpy.geterr(), "printing": printing}


def read_pandas(pandas: Any) -> dict[str, Any]:
    config = sys.modules["pandas._config.config"]
    values = {}
    for name in config._registered_options.keys() - config._deprecated_options.keys():
        values[name] = config._global_config
        for part in name.split("."):
            values[name] = values[name][part]
    return values


def read_pandas_progress(pandas: Any) -> dict[str, Any]:
    """`tqdm.pandas()` adds methods to pandas' classes, and its arguments are in their closure."""
    method = vars(pandas.DataFrame).get("progress_apply")
    held = inspect.getclosurevars(method).nonlocals if inspect.isfunction(method) else {}
    if "cls" not in held:
        return {}
    options = {name: value for name, value in held.get("tqdm_kwargs", {}).items() if type(value) in KEYS}
    return {"tqdm": (held["cls"], options)}


def write_pandas_progress(_: Any, key: str, value: Any) -> None:
    cls, options = value
    cls.pandas(**options)


def read_rc(matplotlib: Any) -> dict[str, Any]:
    # Each kernel's inline backend sets "interactive" for itself, and shows no figure without it.
    values = {key: value for key, value in dict.items(matplotlib.rcParams) if key != "interactive"}
    if not isinstance(values.get("backend"), str):
        values.pop("backend", None)
    return values


def write_rc(matplotlib: Any, key: str, value: Any) -> None:
    if key == "backend":
        matplotlib.use(value)
    else:
        dict.__setitem__(matplotlib.rcParams, key, value)


def write_figure_formats(module: Any, key: str, value: Any) -> None:
    setattr(module.InlineBackend.instance(parent=get_ipython()), key, value)


def read_figure_formats(module: Any) -> dict[str, Any]:
    if not module.InlineBackend.initialized():
        return {}
    return {
        key: getattr(module.InlineBackend.instance(), key)
        for key in ("figure_formats", "print_figure_kwargs")
    }
