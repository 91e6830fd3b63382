"""Notice when a class has other code in one process than in the other.

An importable class crosses by its name. A library that patches it at run time, as Unsloth does, has
patched it in one process only, and the other would quietly compute something else.
"""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import xxhash

from colabguard.code.origins import OURS, is_importable, is_local, is_local_file, is_native
from colabguard.transfer.pickling.type_adapter import type_support

# By (module, name) of a class: a fingerprint of each of its methods.
ClassCode = dict[tuple[str, str], dict[str, str]]

_LIBRARYS_OWN = "the library's own"
_GENERATED = "generated code"
_DEEPEST_WRAPPING = 20
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")


class Difference(NamedTuple):
    """A method whose code differs. Each side is where that code was defined."""

    method: str
    here: str
    there: str


def fingerprint(classes: Iterable[type]) -> ClassCode:
    """Return a fingerprint of each method of these classes and their bases."""
    bases = {base for cls in set(classes) for base in cls.__mro__ if not is_native(base)}
    return {(cls.__module__, cls.__qualname__): _methods(cls) for cls in bases if is_importable(cls)}


def classes_in(code: ClassCode) -> Iterator[tuple[type, dict[str, str]]]:
    """Yield this process's class for each name in `code`, with the fingerprints that `code` has for it."""
    for (module, name), methods in code.items():
        if (cls := _class_named(module, name)) is not None:
            yield cls, methods


def _class_named(module: str, name: str) -> type | None:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


def first_difference(code: ClassCode, *, modules_were_edited: bool) -> Difference | None:
    """Return the first method that differs between this process and the one that took the fingerprints.

    An edit of one of the user's modules is no patch, and gets a note of its own.
    """
    for cls, theirs in classes_in(code):
        ours = _methods(cls)
        if ours == theirs or (modules_were_edited and is_local(sys.modules[cls.__module__])):
            continue
        for name in sorted(ours.keys() | theirs.keys()):
            # A method that one side merely lacks fails loudly there, unless a base class has one.
            inherited = next(
                (found[name] for base in cls.__mro__[1:] if name in (found := _methods(base))), None
            )
            here = ours.get(name, inherited)
            there = theirs.get(name, inherited)
            if here and there and not _is_same_code(here, there):
                return Difference(
                    f"{cls.__qualname__}.{name}", here.partition("#")[0], there.partition("#")[0]
                )
    return None


def replaced_methods(classes: Iterable[type]) -> dict[str, str]:
    """Return where each method was defined that another library has put into these classes or their bases.

    The keys are `module:Class.method`. A wrapper is no replacement, and neither is the user's own function.
    """
    replaced = {}
    for (module, name), methods in fingerprint(classes).items():
        package = module.partition(".")[0]
        for method, code in methods.items():
            place = _innermost_place(code)
            file = place.partition("` in ")[2]
            if file and not file.startswith(("/", f"{package}/", f"{package}.py")):
                replaced[f"{module}:{name}.{method}"] = place
    return replaced


def first_undone(replaced: dict[str, str]) -> Difference | None:
    """Return the first of those methods that has other code in this process."""
    for key, place in sorted(replaced.items()):
        module, _, qualified_method = key.partition(":")
        name, _, method = qualified_method.rpartition(".")
        cls = _class_named(module, name)
        definitions = (_methods(base).get(method) for base in cls.__mro__) if cls is not None else ()
        code = next(filter(None, definitions), None)
        if code and _innermost_place(code) != place:
            return Difference(qualified_method, _innermost_place(code), place)
    return None


def _innermost_place(code: str) -> str:
    return code.rpartition("|")[2].partition("#")[0]


def _is_same_code(first: str, second: str) -> bool:
    """Return whether two fingerprints are of the same code.

    A wrapper may compile itself on its first call, as those of networkx do. What it wraps decides then.
    """
    if any(_GENERATED in wrapper for code in (first, second) for wrapper in code.split("|")[:-1]):
        return first.rpartition("|")[2] == second.rpartition("|")[2]
    return first == second


def _lazy_patchers() -> tuple[str, ...]:
    return tuple(package for support in type_support() for package in support.patches_lazily)


def _methods(cls: type) -> dict[str, str]:
    found = {}
    native = (
        _LIBRARYS_OWN if is_native(cls) and cls.__module__.startswith(_lazy_patchers()) else "native code"
    )
    for name, member in list(vars(cls).items()):
        if type(member) in (staticmethod, classmethod, types.MethodType):
            member = member.__func__
        elif type(member) is property:
            member = member.fget
        if type(member) is types.FunctionType:
            found[name] = _of_function(member)
        elif type(member) in (functools.partial, functools.partialmethod, types.BuiltinFunctionType):
            found[name] = f"a {type(member).__name__}"
        elif is_native(cls) and callable(member):
            found[name] = native
    return found


def _of_function(function: Any) -> str:
    """Return where a function was defined, then `#` and a hash of its code and of the code that it wraps.

    A library such as torch patches its classes, and others', when a feature is first used, and does so
    in each process. Its wrappers are passed over, as ours are.
    """
    layers: list[str] = []
    for _ in range(_DEEPEST_WRAPPING):
        if type(function) is not types.FunctionType:
            layers += [f"a {type(function).__name__}"] if layers and function is not None else []
            break
        if layer := _of_code(function.__code__, function.__code__.co_filename):
            layers.append(layer)
        function = vars(function).get("__wrapped__")
    return "|".join(layers) or _LIBRARYS_OWN


@functools.lru_cache(maxsize=1 << 14)
def _of_code(code: types.CodeType, file: str) -> str:
    folders = (f"{sys.modules[package].__path__[0]}/" for package in _lazy_patchers())
    if file.startswith((OURS, *folders)):
        return ""
    where = (
        file.rpartition("-packages/")[2].removeprefix(_STANDARD_LIBRARY)
        if file.endswith(".py")
        else _GENERATED
    )
    place = f"`{code.co_name}` in {where}"
    if is_local_file(file):  # it may have been edited
        return f"{place}#"
    constants = [value for value in code.co_consts if type(value) in (int, float, bool)]
    return f"{place}#{xxhash.xxh3_64_hexdigest(code.co_code + repr((code.co_names, constants)).encode())}"
