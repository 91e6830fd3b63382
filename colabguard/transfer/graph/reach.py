"""Child process: the user's own code and objects that some variables lead to."""

from __future__ import annotations

import functools
import itertools
import sys
import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from colabguard.code import frames
from colabguard.code.origins import is_local, original_of
from colabguard.compat.bytecode import words_of
from colabguard.transfer.pickling.components import CONTENTS, KEYS, own_dict

Named = tuple[str, Any]  # a path as the user would type it, and what is there

_MOST_OBJECTS = 5000
_SHORT = 16
_WRAPPERS = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}


def is_users_function(obj: object) -> bool:
    return type(obj) is types.FunctionType and frames.is_users_code(obj.__code__)


def is_users_class(cls: type) -> bool:
    module = vars(cls).get("__module__")
    return module == "__main__" or (type(module) is str and is_local(sys.modules.get(module)))


def named(names: Iterable[str], scope: Mapping[str, Any]) -> list[Named]:
    return [(name, scope[name]) for name in sorted(names) if name in scope]


def reach(roots: Iterable[Named]) -> Iterator[Named]:
    """Yield the objects that the roots lead to, each with its path, nearest first.

    It goes into neither a library's objects nor long lists, and runs none of the code.
    """
    pending = list(roots)
    seen = set[int]()
    for path, obj in itertools.islice(pending, _MOST_OBJECTS):
        if type(obj) not in KEYS and id(obj) not in seen:
            seen.add(id(obj))
            yield path, obj
            pending += _members(path, obj)


def _members(path: str, obj: Any) -> Iterator[Named]:
    cls = type(obj)
    if cls is types.FunctionType:
        yield from _used_by(path, obj)
    elif cls in _WRAPPERS:
        yield from ((path, getattr(obj, name)) for name in _WRAPPERS[cls])
    elif cls in (list, tuple):
        yield from (
            (f"{path}[{index}]", item) for index, item in enumerate(obj if len(obj) <= _SHORT else ())
        )
    elif cls in (dict, OrderedDict):
        entries = list(obj.items()) if len(obj) <= _SHORT else []
        yield from ((f"{path}[{key!r}]" if type(key) in KEYS else path, value) for key, value in entries)
    elif issubclass(cls, type):
        for base in filter(is_users_class, obj.__mro__):
            yield from _attributes(base.__name__, vars(base))
    elif issubclass(cls, types.ModuleType):
        yield from _attributes(path, vars(obj) if is_local(obj) else {})
    elif cls is types.SimpleNamespace or is_users_class(cls):
        yield path, cls
        yield from _attributes(path, own_dict(obj) if cls.__dictoffset__ else {})


def _attributes(path: str, attributes: Mapping[str, Any]) -> Iterator[Named]:
    return ((f"{path}.{name}", value) for name, value in list(attributes.items()) if name != "__builtins__")


def _used_by(path: str, function: types.FunctionType) -> Iterator[Named]:
    yield path, vars(function).get("__wrapped__")
    if is_users_function(function):
        code = original_of(function.__code__)
        yield from named(words_of(code), function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from ((name, value) for value in CONTENTS.view(cell))
        yield from zip(
            code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False
        )
        yield from (function.__kwdefaults__ or {}).items()
