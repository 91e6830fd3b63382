"""Child process: has anything that this child imported changed on disk since?"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import time

from colabguard.transfer.source.module_versions import ModuleVersions, on_disk
from colabguard.transfer.source.origins import OURS, is_local_file


class ImportFreshness:
    """Compares the modules that this child has loaded with their files, and with the notebook's."""

    def __init__(self) -> None:
        self._started = self._checked = time.time_ns()
        self._stamps = ModuleVersions()

    def note_imports(self) -> None:
        self._stamps.update()

    def is_stale(self, notebook: dict[str, int], *, any_install: bool) -> bool:
        """An edit that the notebook has not reloaded does not count: it runs the old code too."""
        for path, stamp in self._stamps.update().items():
            if stamp != on_disk(path) and stamp != notebook.get(path):
                return True
        importlib.invalidate_caches()
        since, self._checked = self._checked, time.time_ns() - 10**7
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
