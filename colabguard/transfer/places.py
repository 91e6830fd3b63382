"""State that a notebook keeps outside its variables, and that crosses like one.

A place is a name in the namespace, or a tuple:
    ("attribute", module or class, name)    `Image.MAX_IMAGE_PIXELS = None`, or data in the user's module
    ("handlers", logger's name)
    ("magic", kind, name)                   defined in the notebook
    ("comm", id), ("comm target", name)     widgets and Colab's downloads, which the browser calls
    ("callback", name)                      given to Colab's `output.register_callback` in the child
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import logging
import pkgutil
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from IPython.core.getipython import get_ipython

from colabguard.transfer.code import is_importable, is_local, is_native
from colabguard.transfer.site import Site

Place = str | tuple[Any, ...]
NOTHING: Any = type("Nothing", (), {})()
KERNEL_LOGGERS = ("IPKernelApp", "ChildApp", "traitlets", "tornado", "Comm", "ipykernel", "parso")
colab_callbacks: dict[str, Any] = {}


def _holder(site: Site, place: Place) -> Any:
    """The dict that holds a place, unless it is an attribute."""
    if isinstance(place, str):
        return site.namespace
    if place[0] == "callback":
        return colab_callbacks
    shell: Any = get_ipython()
    if place[0] == "magic":
        return shell.magics_manager.magics[place[1]]
    manager = getattr(getattr(shell, "kernel", None), "comm_manager", None)
    return {} if manager is None else manager.comms if place[0] == "comm" else manager.targets


def _attribute(place: Place) -> tuple[Any, str] | None:
    if isinstance(place, str) or place[0] not in ("attribute", "handlers"):
        return None
    return (logging.getLogger(place[1]), "handlers") if place[0] == "handlers" else (place[1], place[2])


def read(site: Site, place: Place) -> Any:
    if attribute := _attribute(place):
        owner, name = attribute
        return vars(owner).get(name, NOTHING) if isinstance(owner, type) else getattr(owner, name, NOTHING)
    return _holder(site, place).get(place if isinstance(place, str) else place[-1], NOTHING)


def write(site: Site, place: Place, value: Any) -> None:
    if attribute := _attribute(place):
        with contextlib.suppress(AttributeError, TypeError):
            if value is NOTHING:
                delattr(*attribute)
            else:
                setattr(*attribute, value)
        return
    holder, key = _holder(site, place), place if isinstance(place, str) else place[-1]
    if value is NOTHING:
        holder.pop(key, None)
    elif holder is colab_callbacks:
        importlib.import_module("google.colab.output").register_callback(key, value)
    else:
        holder[key] = value


def name_of(place: Place) -> str:
    if isinstance(place, str):
        return place
    if place[0] == "attribute":
        return f"{place[1].__name__}.{place[2]}"
    return (
        f"logging.getLogger({place[1]!r}).handlers" if place[0] == "handlers" else f"{place[0]} {place[-1]}"
    )


def assigned(site: Site, chains: Iterable[tuple[str, ...]]) -> Iterator[Place]:
    """The attributes of modules and importable classes that the user's code assigns to."""
    for root, *middle, name in chains:
        if not _is_shared(start := site.namespace.get(root)):
            continue
        with contextlib.suppress(Exception):
            owner = functools.reduce(getattr, middle, start)
            if _is_shared(owner) and not (owner is sys and name not in ("argv", "tracebacklimit")):
                yield "attribute", owner, name


def _is_shared(obj: object) -> bool:
    if issubclass(type(obj), types.ModuleType):
        return vars(obj).get("__name__") not in ("__main__", None)
    return issubclass(type(obj), type) and is_importable(obj)


def grafted(site: Site, classes: Iterable[type]) -> Iterator[Place]:
    """Methods that the notebook added to importable classes, by a decorator for instance."""
    for owner in {parent for cls in classes for parent in cls.__mro__ if not is_native(parent)}:
        for name, value in list(vars(owner).items()):
            if type(value) is types.FunctionType and value.__globals__ is site.namespace:
                yield "attribute", owner, name


_imported: dict[str, Any] = {}
_local: list[types.ModuleType] = []


def local_modules() -> list[types.ModuleType]:
    """The user's own. Each cell asks several times, and torch alone brings thousands to look through."""
    global _imported, _local
    if sys.modules != _imported:
        _imported = sys.modules.copy()
        _local = [module for name, module in _imported.items() if name != "__main__" and is_local(module)]
    return _local


def module_data(modules: Iterable[types.ModuleType]) -> Iterator[Place]:
    """The data of these modules, and of the classes and functions that they define."""
    for module in modules:
        owners: list[Any] = [module]
        for owner in owners:
            for name, value in list(vars(owner).items()):
                if _is_defined_in(module, value) and value.__name__ == name:
                    owners += [] if any(value is known for known in owners) else [value]
                elif _is_data(name, value, of_class=isinstance(owner, type)):
                    yield "attribute", owner, name


def _is_defined_in(module: types.ModuleType, value: Any) -> bool:
    is_owner = issubclass(type(value), type | types.FunctionType) and not issubclass(
        type(value), enum.EnumMeta
    )
    return is_owner and value.__module__ == module.__name__ and is_importable(value)


def _is_data(name: str, value: Any, *, of_class: bool) -> bool:
    cls = type(value)
    is_stateless = cls is object or getattr(cls, "__module__", "") in ("typing", "__future__")
    is_machinery = name.startswith("__") or (of_class and (name == "_abc_impl" or hasattr(cls, "__get__")))
    # `ACTIVATION = nn.GELU` is a setting, and `from torch.nn import GELU` is not.
    is_alias = (
        issubclass(cls, type | types.FunctionType | types.BuiltinFunctionType) and value.__name__ != name
    )
    return not (is_machinery or is_stateless or (_is_code(value) and not is_alias))


def module_of(place: Place) -> types.ModuleType | None:
    """The user's own module that a place lies in, if it does."""
    if isinstance(place, str) or place[0] != "attribute":
        return None
    owner = place[1]
    module = owner if isinstance(owner, types.ModuleType) else sys.modules.get(owner.__module__)
    return module if is_local(module) else None


def address_of(place: Place) -> str | None:
    """`module:Class.name` for data in the user's own module, by which a later kernel finds it."""
    if (module := module_of(place)) is None:
        return None
    owner: Any = place[1]
    within = "" if owner is module else f"{owner.__qualname__}."
    return f"{module.__name__}:{within}{place[2]}"


def at_address(address: str) -> Any:
    """None if there is nothing there."""
    with contextlib.suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(address)
    return None


def _is_code(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, type | types.FunctionType):
        return value.__module__ != "__main__"
    return issubclass(cls, types.ModuleType | types.BuiltinFunctionType | types.MethodType | logging.Logger)


def handlers() -> Iterator[Place]:
    """The loggers that the user gave handlers. A library sets up its own in each process."""
    yield "handlers", ""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and logger.handlers and not name.startswith(KERNEL_LOGGERS):
            package = sys.modules.get(name.partition(".")[0])
            of_library = package is not None and name != "__main__" and not is_local(package)
            if not of_library or any(
                isinstance(handler, logging.FileHandler) or type(handler).__module__ == "__main__"
                for handler in logger.handlers
            ):
                yield "handlers", name


def magics(site: Site) -> Iterator[Place]:
    if (shell := get_ipython()) is not None:
        for kind, table in shell.magics_manager.magics.items():
            for name, function in table.items():
                if getattr(function, "__globals__", None) is site.namespace:
                    yield "magic", kind, name


def comms(site: Site) -> set[Place]:
    return {(kind, key) for kind in ("comm", "comm target") for key in _holder(site, (kind,))}
