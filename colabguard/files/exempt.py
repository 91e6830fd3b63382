"""The places that are no part of a cell's files: devices, caches, and our own folders."""

from __future__ import annotations

import glob
import os
import tempfile
from pathlib import Path

from colabguard.rundir.folders import SCRATCH_PREFIX, cache_folder

_CACHES = ("~/.cache", "~/.triton", "~/.nv")
_CACHE_SETTINGS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


def temporary_folder() -> str:
    return os.path.realpath(tempfile.gettempdir())


def exempt_patterns(own: str, *, for_journal: bool) -> list[str]:
    """Return patterns for `fnmatch`. What lies below a match is exempt too. `own` is the record's folder."""
    folders = [*map(os.path.expanduser, _CACHES), *filter(None, map(os.environ.get, _CACHE_SETTINGS))]
    scratch = next((str(path) for path in Path(own).parents if path.name.startswith(SCRATCH_PREFIX)), own)
    folders += [str(cache_folder()), scratch]
    patterns = ["/dev", "/proc", "/sys", *(glob.escape(os.path.realpath(folder)) for folder in folders)]
    patterns.append(f"{glob.escape(temporary_folder())}/torchinductor_*")
    # SQLite makes its shared index again. In an overlay, the index must go with its database.
    return [*patterns, "*/__pycache__", "*-shm"] if for_journal else patterns
