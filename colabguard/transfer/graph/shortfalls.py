"""Tell the user, by name, which objects did not come out of a pickle as they went in."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from colabguard.model.units import as_sentence, listed
from colabguard.transfer.graph import paths
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.pickling.placeholder import Placeholder
from colabguard.transfer.pickling.reader import Failure
from colabguard.transfer.pickling.type_adapter import type_support
from colabguard.transfer.source.origins import is_local

_MOST_NAMED = 4


def name_failures(namespace: Namespace, roots: dict[str, Any], failures: list[Failure]) -> list[str]:
    """Return a sentence for each cause, and let each placeholder say what it stands for."""
    found = paths.find(namespace, roots, {id(each.stand_in) for each in failures}) if failures else {}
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
