"""Child process: what drawing a loop's items depends on, and what it disturbs.

A resumed loop draws the items that were done, and drops them. They must come out as they first did,
and afterwards all must be as in the snapshot.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import xxhash

from colabguard.model.units import MIB
from colabguard.transfer import ambient
from colabguard.transfer.absent import Absent
from colabguard.transfer.code import is_importable, is_local
from colabguard.transfer.facets import ENTRIES, ITEMS
from colabguard.transfer.names import scan
from colabguard.transfer.paths import is_leaf

_STATES = {  # type's name -> how to read and set the state of a generator of the user's own
    "Generator": ("get_state", "set_state"),
    "RandomState": ("get_state", "set_state"),
    "Random": ("getstate", "setstate"),
}
_MOST_OBJECTS, _SHORT, _MOST_COPIED, _MOST_DRAWS = 300, 16, 128 * MIB, 256


def behind(roots: Iterable[object], namespace: dict[str, Any]) -> list[Any]:
    """The nearest objects behind a loop's iterable: its loader, dataset, transforms, and their globals."""
    found = {id(root): root for root in roots}
    pending = list(found.values())
    for obj in pending:
        for held in _held_by(obj, namespace):
            if (
                not is_leaf(held)
                and held is not namespace
                and id(held) not in found
                and len(found) < _MOST_OBJECTS
            ):
                found[id(held)] = held
                pending.append(held)
    return pending


def _held_by(obj: Any, namespace: dict[str, Any]) -> Iterable[Any]:
    cls = type(obj)
    if is_leaf(obj) or is_a(obj, "torch.nn", "Module"):
        return ()
    if cls is types.FunctionType:
        return map(namespace.get, scan(obj.__code__).read if obj.__globals__ is namespace else ())
    if cls in (list, tuple, dict):
        return () if len(obj) > _SHORT else obj.values() if cls is dict else obj
    attributes = dict(vars(obj)) if cls.__dictoffset__ else {}
    return [cls, *(value for name, value in attributes.items() if name != "_iterator")]


def globals_written_by(objects: Iterable[Any], namespace: dict[str, Any]) -> set[str]:
    functions = (obj for obj in objects if type(obj) is types.FunctionType and obj.__globals__ is namespace)
    return set().union(*(scan(function.__code__).written for function in functions))


def is_a(obj: object, module: str, name: str) -> bool:
    """`isinstance`, without importing the module or asking the object."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and issubclass(type(obj), cls)


class Randomness:
    """The state of every generator that a loop's iterable is likely to draw from."""

    def __init__(self, namespace: dict[str, Any], roots: Iterable[object]) -> None:
        self.shared = ambient.capture(ambient.GENERATORS)
        loaders = [value for value in namespace.values() if _is_loader(value)]
        values = {id(value): value for value in (*namespace.values(), *behind([*roots, *loaders], namespace))}
        self.own = [(value, _get_state(value)) for value in values.values() if _is_generator(value)]
        self.unstarted = [
            value
            for value in values.values()
            if _is_loader(value) and vars(value).get("_iterator", ...) is None
        ]

    def restore(self, *, workers: bool = False) -> None:
        ambient.apply(self.shared, ambient.GENERATORS)
        for generator, state in self.own:
            if hasattr(generator, "bit_generator"):
                generator.bit_generator.state = state
            else:
                getattr(generator, _STATES[type(generator).__name__][1])(state)
        for loader in self.unstarted if workers else ():
            loader._iterator = None


def _is_loader(value: object) -> bool:
    return is_a(value, "torch.utils.data", "DataLoader")


def _is_generator(value: object) -> bool:
    cls = type(value)
    return cls.__name__ in _STATES and cls.__module__.startswith(("torch", "numpy", "random"))


def _get_state(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return getattr(generator, _STATES[type(generator).__name__][0])()


class Draws:
    """torch's random state at the latest draws that used it.

    A generator such as `while True: yield from loader` shuffles between two steps, from wherever
    dropout has left the state. Drawing again without those steps would give another order.
    """

    def __init__(self) -> None:
        self.states: dict[int, bytes] = {}

    @staticmethod
    def are_needed(roots: Iterable[object]) -> bool:
        functions = (each for root in roots for each in (root, getattr(type(root), "__iter__", None)))
        return "torch" in sys.modules and any(
            type(function) is types.FunctionType and inspect.isgeneratorfunction(function)
            for function in functions
        )

    def follow(self, iterator: Iterator[Any], done: int) -> Iterator[Any]:
        from colabguard.transfer.adapters.torch_settings import get_cpu_state, set_cpu_state

        for number in itertools.count():
            if number < done and number in self.states:
                set_cpu_state(self.states[number])
            before = get_cpu_state()
            try:
                item = next(iterator)
            except StopIteration:
                return
            if number >= done and get_cpu_state() != before:
                self.states[number] = before
                if len(self.states) > _MOST_DRAWS:
                    del self.states[next(iter(self.states))]
            yield item


def keep_as_they_are(objects: Iterable[Any]) -> Callable[[], None]:
    """Returns what puts them back: drawing may shuffle a list in place, or count the epochs."""
    undo: list[Callable[[], object]] = []
    room = _MOST_COPIED
    for obj in objects:
        cls = type(obj)
        if cls is list:
            undo.append(functools.partial(ITEMS.apply, obj, ITEMS.content(obj)))
        elif issubclass(cls, dict):
            undo.append(functools.partial(ENTRIES.apply, obj, ENTRIES.content(obj)))
        elif _is_array(obj):
            if obj.nbytes <= room // 2 and not getattr(obj, "requires_grad", False):
                room -= obj.nbytes
                undo.append(
                    functools.partial(_refill, obj, obj.copy() if hasattr(obj, "copy") else obj.clone())
                )
        elif _is_users(cls) and cls.__dictoffset__ and not isinstance(obj, type):
            attributes = {name: held for name, held in vars(obj).items() if type(held) is not Absent}
            undo.append(functools.partial(vars(obj).update, attributes))

    def put_back() -> None:
        while undo:
            undo.pop()()

    return put_back


def _refill(array: Any, copy: Any) -> None:
    if ((array != copy) & (copy == copy)).any():  # it may be read-only, or a mapped file
        array[...] = copy


def _is_array(obj: Any) -> bool:
    if is_a(obj, "torch", "Tensor"):
        return str(obj.layout) == "torch.strided" and not (obj.is_meta or obj.is_nested)
    return is_a(obj, "numpy", "ndarray") and obj.dtype.kind in "biuf"


def _is_users(cls: type) -> bool:
    return not is_importable(cls) or is_local(sys.modules[cls.__module__])


def fingerprint(item: object) -> str:
    """Of the numbers and the text in a batch."""
    state, pending = xxhash.xxh3_64(), [item]
    for part in itertools.islice(pending, 1000):
        with contextlib.suppress(Exception):
            if isinstance(part, Mapping | list | tuple):
                pending += itertools.islice(part.values() if isinstance(part, Mapping) else part, 1000)
            elif isinstance(part, str | int | float) or is_a(part, "numpy", "generic"):
                state.update(repr(part).encode())
            elif _is_array(part):
                flat: Any = part.reshape(-1)  # type: ignore[attr-defined]
                state.update(repr(flat[:: 1 + len(flat) // 1000].tolist()).encode())
    return state.hexdigest()
