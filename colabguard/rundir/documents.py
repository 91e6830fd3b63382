"""Versioned JSON files, written atomically and read with suspicion."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TypeVar

from colabguard.model.codec import decode

T = TypeVar("T")
LARGEST = 16 << 20


def write_document(path: Path, data: object) -> None:
    """`data` may hold dataclasses."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(json.dumps(data, default=vars))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_document(path: Path, kind: type[T], newest: int) -> T:
    """Raises ValueError with a phrase that completes "this file ..."."""
    try:
        if not path.is_file() or path.stat().st_size > LARGEST:
            raise OSError
        data = json.loads(path.read_bytes())
        version = data["version"] + 0
        if version <= newest:
            return decode(kind, data)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"is damaged: {path.name} cannot be read") from None
    raise ValueError(f"was written by a newer colabguard (format {version}; this one reads up to {newest})")
