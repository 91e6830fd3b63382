"""One side of a transfer: the notebook or the child."""

from __future__ import annotations

import builtins
import contextlib
import gc
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from colabguard.secrets.collect import Secrets

# Made by IPython, Python or Dynamo in each process for itself.
_OWN = re.compile(
    r"__(name|doc|package|loader|spec|builtins?|warningregistry|session|file)__"
    r"|__(builtins_dict|compiled_fn|resume_at|import_|comprehension)\w*|___[a-z]\w*|_\d+_c\d+"
)
SHELL_NAMES = {"get_ipython", "exit", "quit", "open"}
DEEPEST = 10_000


@dataclass
class Namespace:
    """The global variables of one process."""

    globals: dict[str, Any]
    hidden: dict[str, Any] = field(default_factory=dict)  # what the shell put in the namespace
    kept: dict[str, object] = field(
        default_factory=dict
    )  # what could not move to the other process, by token
    secrets: Secrets = field(default_factory=Secrets)

    def is_own(self, name: object) -> bool:
        """Return whether this name belongs to the process, so that it never crosses."""
        if not isinstance(name, str) or _OWN.fullmatch(name):
            return True
        return name in SHELL_NAMES and self.globals.get(name) is self.hidden.get(name)

    def variables(self) -> dict[str, Any]:
        """Return the user's own variables, without `Out`, `_` and the like."""
        hidden = {"_": "", "__": "", "___": "", **self.hidden}  # the shell lists these only after a result
        return {
            name: value
            for name, value in list(self.globals.items())
            if not self.is_own(name) and hidden.get(name, hidden) is not value
        }

    def fixtures(self) -> list[Any]:
        """Return the dicts that stand for their counterparts on the other side, and are never copied."""
        return [self.globals, vars(builtins), sys.modules]


@contextlib.contextmanager
def bulk_work() -> Iterator[None]:
    """Pause the garbage collector and raise the recursion limit for the block.

    Collections during a transfer would rescan everything that it has built so far.
    """
    collecting = gc.isenabled()
    limit = sys.getrecursionlimit()
    gc.disable()
    sys.setrecursionlimit(max(limit, DEEPEST))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if collecting:
            gc.enable()
