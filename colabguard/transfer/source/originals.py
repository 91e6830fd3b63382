"""The code of the user's functions as they wrote it, while a rewritten one runs in its place."""

from __future__ import annotations

import weakref
from types import CodeType

_originals: weakref.WeakKeyDictionary[CodeType, CodeType] = weakref.WeakKeyDictionary()


def note_rewritten(rewritten: CodeType, original: CodeType) -> None:
    _originals.pop(rewritten, None)  # an equal one, which may be from another file
    _originals[rewritten] = original


def original_of(code: CodeType) -> CodeType:
    """Only this is ever stored, compared or sent."""
    return _originals.get(code, code) if _originals else code
