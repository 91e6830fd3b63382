"""Which version of each of the user's own modules a process has loaded."""

from __future__ import annotations

import os

from colabguard.transfer.source.origins import local_modules


def on_disk(path: str) -> int:
    try:
        found = os.stat(path)
    except OSError:
        return 0
    return found.st_mtime_ns + found.st_size


class ModuleVersions:
    """The state of each file of the user's at the time when this process imported it."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[object, int]] = {}

    def any_edited(self) -> bool:
        """Since this process loaded it."""
        return any(stamp != on_disk(path) for path, stamp in self.update().items())

    def update(self) -> dict[str, int]:
        """Call after any code that may import. A reload shows as a new `__spec__`."""
        seen = {}
        for module in local_modules():
            path = vars(module)["__file__"]  # not the name: torch generates modules, a file for each process
            spec, old = vars(module).get("__spec__"), self._seen.get(path)
            seen[path] = old if old and old[0] is spec else (spec, on_disk(path))
        self._seen = seen
        return {path: stamp for path, (_, stamp) in seen.items()}
