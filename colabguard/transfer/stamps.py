"""Which version of each of the user's own modules a process has loaded."""

from __future__ import annotations

import os
from types import ModuleType

from colabguard.transfer.places import local_modules


def on_disk(module: ModuleType) -> int:
    try:
        found = os.stat(vars(module)["__file__"])
    except OSError:
        return 0
    return found.st_mtime_ns + found.st_size


class Stamps:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[object, int]] = {}

    def update(self) -> dict[str, int]:
        """Call after any code that may import. A reload shows as a new `__spec__`."""
        seen = {}
        for name, module in local_modules().items():
            spec, old = vars(module).get("__spec__"), self._seen.get(name)
            seen[name] = old if old and old[0] is spec else (spec, on_disk(module))
        self._seen = seen
        return {name: stamp for name, (_, stamp) in seen.items()}
