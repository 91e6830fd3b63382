"""Which version of each module a process has loaded, and whether its file has changed since."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import time

from colabguard.code.origins import OURS, is_local_file, local_modules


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
        """Return whether any of the files has been edited since this process loaded it."""
        return any(stamp != on_disk(path) for path, stamp in self.update().items())

    def update(self) -> dict[str, int]:
        """Note the modules that have been loaded, and return the stamp of each by its path.

        Call it after any code that may import. A reload shows as a new `__spec__`.
        """
        seen = {}
        for module in local_modules():
            path = vars(module)["__file__"]  # not the name: torch generates modules, a file for each process
            spec = vars(module).get("__spec__")
            old = self._seen.get(path)
            seen[path] = old if old and old[0] is spec else (spec, on_disk(path))
        self._seen = seen
        return {path: stamp for path, (_, stamp) in seen.items()}


class ImportFreshness:
    """A comparison of the modules that this child has loaded with their files, and with the notebook's."""

    def __init__(self) -> None:
        self._started = time.time_ns()
        self._checked = self._started
        self._stamps = ModuleVersions()

    def note_imports(self) -> None:
        self._stamps.update()

    def is_stale(self, notebook: dict[str, int], *, any_install: bool) -> bool:
        """Return whether a loaded module has been edited or reinstalled since.

        An edit that the notebook has not reloaded does not count: it runs the old code too. With
        `any_install`, any change to a folder of packages counts.
        """
        for path, stamp in self._stamps.update().items():
            if stamp != on_disk(path) and stamp != notebook.get(path):
                return True
        importlib.invalidate_caches()
        since = self._checked
        self._checked = time.time_ns() - 10**7
        if not any(_changed(folder, since) for folder in sys.path if folder.endswith("-packages")):
            return False
        if any_install:
            return True
        files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        installed = [
            file
            for file in files
            if isinstance(file, str) and file.startswith("/") and not is_local_file(file)
        ]
        return any(_changed(file, self._started, True) for file in installed if not file.startswith(OURS))

    def notes(self, notebook: dict[str, int]) -> list[str]:
        return [
            f"`{os.path.basename(path)}` was edited after the notebook imported it, "
            "and the guarded cell ran the edited file. "
            "Reload it to have the notebook do the same."
            for path, stamp in self._stamps.update().items()
            if notebook.get(path, stamp) != stamp
        ]


def _changed(path: str, since: int, if_missing: bool = False) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(path).st_ctime_ns > since
    return if_missing
