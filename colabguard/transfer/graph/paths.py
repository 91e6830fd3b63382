"""Paths through the object graph, such as `trainer.logger._lock`: to name things, and to find them again."""

from __future__ import annotations

import gc
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from colabguard.code.origins import is_importable, is_local
from colabguard.compat.bytecode import scan
from colabguard.log import BestEffort
from colabguard.model.units import as_sentence, listed
from colabguard.transfer.adapters.registry import AdapterCache
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.pickling.components import KEYS, Edge, Link, StateComponent
from colabguard.transfer.pickling.placeholder import Placeholder
from colabguard.transfer.pickling.reader import Failure
from colabguard.transfer.pickling.type_adapter import TypeAdapter, type_support

_MOST_NAMED = 4


def is_leaf(obj: object) -> bool:
    """Return whether this is a plain value or a piece of a library, which no path leads into."""
    cls = type(obj)
    if cls in KEYS or cls is types.CodeType or issubclass(cls, types.ModuleType):
        return True
    return (cls is types.FunctionType or issubclass(cls, type)) and is_importable(obj)


def edges(
    obj: Any,
    adapters: Mapping[type, TypeAdapter],
    before: Callable[[Any, StateComponent], Any] = lambda *_: None,
) -> Iterator[Edge]:
    if issubclass(type(obj), tuple):
        yield from ((("item", index), item) for index, item in enumerate(tuple.__iter__(obj)))
    elif type(obj) is frozenset:
        yield from ((None, member) for member in obj)
    for component in adapters[type(obj)].components:
        with BestEffort("following an object"):  # a path is never worth a failure
            view = None if component.by_value else before(obj, component)
            yield from component.edges(
                obj, component.view(obj) if view is None and not component.by_value else view
            )


def follow(obj: Any, link: Link) -> Any:
    """Follow one link. Raises if there is nothing there."""
    how, key = link
    if how == "item":
        base: Any = next(base for base in (dict, list, tuple, deque) if isinstance(obj, base))
        if base is dict and not dict.__contains__(obj, key):
            raise KeyError(key)
        return base.__getitem__(obj, key)
    if how == "attr":
        own = vars(obj) if hasattr(type(obj), "__dict__") and type(obj).__dictoffset__ else {}
        return own[key] if key in own else object.__getattribute__(obj, key)
    if how == "argument":
        return obj.__reduce_ex__(4)[1][key]
    if how == "class":
        return type(obj)
    return next(support.links[how] for support in type_support() if how in support.links)(obj, key)


def spell(root: str, links: Iterable[Link | None]) -> str:
    """Return a path as a user would type it."""
    unspoken = {name for support in type_support() for name in support.unspoken}
    text = root
    through = False
    for how, key in filter(None, links):
        if how in ("global", "module data"):
            text = key.replace(":", ".")
        elif how == "attr" and key in unspoken:
            through = True
            continue
        elif how == "attr" or (through and str(key).isidentifier()):
            text += f".{key}"
        elif how == "item":
            text += f"[{key}]" if through else f"[{repr(key)[:40]}]"
        through = False
    return text


def find(
    namespace: Namespace,
    roots: dict[str, Any],
    targets: Collection[int],
    skip_globals: Collection[str] | None = None,
) -> dict[int, str]:
    """Return what `find_links` finds, with each path as a user would type it."""
    return {
        key: spell("", links) for key, links in find_links(namespace, roots, targets, skip_globals).items()
    }


def find_links(
    namespace: Namespace,
    roots: dict[str, Any],
    targets: Collection[int],
    skip_globals: Collection[str] | None = None,
) -> dict[int, list[Link | None]]:
    """Return the shortest path to each of the targets that the roots lead to.

    The globals of functions are followed too, unless `skip_globals` is None or names them.
    """
    adapters = AdapterCache()
    found = {}
    came_from: dict[int, tuple[Any, Link | None, Any]] = {
        id(obj): (None, None, obj) for obj in namespace.fixtures()
    }
    queue: deque[Any] = deque()

    def reach(parent: Any, link: Link | None, obj: Any) -> None:
        if id(obj) in came_from or is_leaf(obj):
            return
        came_from[id(obj)] = parent, link, obj
        if id(obj) not in targets:
            queue.append(obj)
            return
        links = [link]
        while parent is not None:
            parent, link, _ = came_from[id(parent)]
            links.append(link)
        found[id(obj)] = links[::-1]

    for name, value in roots.items():
        reach(None, ("global", name), value)
    while queue and len(found) < len(targets):
        obj = queue.popleft()
        for link, held in edges(obj, adapters):
            reach(obj, link, held)
        if type(obj) is types.FunctionType:
            if skip_globals is not None and obj.__globals__ is namespace.globals:
                for name in sorted(scan(obj.__code__).read & namespace.globals.keys()):
                    if name not in skip_globals and not namespace.is_own(name):
                        reach(obj, ("global", name), namespace.globals[name])
        elif type(obj).__module__ in ("builtins", "functools", "weakref") and not isinstance(obj, type):
            for held in gc.get_referents(obj):
                reach(obj, None, held)
    return found


def is_worth_naming(path: str) -> bool:
    """Return whether to tell the user that the object at this path could not be copied.

    What a tqdm bar has run through is in every training cell.
    """
    return not path.endswith(".iterable")


def name_failures(namespace: Namespace, roots: dict[str, Any], failures: list[Failure]) -> list[str]:
    """Return a sentence for each cause, and let each placeholder say what it stands for."""
    found = find(namespace, roots, {id(each.stand_in) for each in failures}) if failures else {}
    by_cause: dict[str, list[str]] = {failure.why: [] for failure in failures}
    for failure in failures:
        if path := found.get(id(failure.stand_in)):
            by_cause[failure.why].append(f"`{path}`")
            if type(failure.stand_in) is Placeholder:
                failure.stand_in._what = f"`{path}`"
    kinds = {failure.why: as_sentence(failure.what) for failure in failures}
    return [
        f"{listed(names, _MOST_NAMED) if names else kinds[why]} could not be rebuilt ({why})."
        for why, names in by_cause.items()
    ]


def users_global_hooks() -> list[str]:
    """Return the names of the user's functions that a library calls for all objects. They do not cross."""
    hooks = (hook for support in type_support() for hook in support.global_hooks())
    functions = (getattr(hook, "func", hook) for hook in hooks)  # of a partial
    return [
        f"`{getattr(function, '__name__', type(function).__name__)}`"
        for function in functions
        if (module := getattr(function, "__module__", "")) == "__main__" or is_local(sys.modules.get(module))
    ]


def name_reordered(variables: Mapping[Any, Any], sets: list[Any]) -> list[str]:
    """Return a sentence on those of these sets of strings that are variables."""
    reordered = set(map(id, sets))
    names = [f"`{name}`" for name, value in variables.items() if id(value) in reordered and type(name) is str]
    note = f"Strings hash otherwise in this process, so the order of {listed(names)} has changed."
    return [f"{note} Use `sorted` where that matters."] if names else []
