"""Secrets are never written to a checkpoint.

A key stands there, which only this notebook's kernel can read.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

_SHORTEST_PART = 8  # a shorter secret counts only where it is the whole string
_MASK = re.compile(r"\[secret ([0-9a-f]{16})\]")


class Vault:
    """The secrets that this process knows, by their keys."""

    def __init__(self) -> None:
        self._by_key: dict[str, str] = {}
        self._keys: dict[str, str] = {}  # longest secret first

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def add(self, secrets: Iterable[str], salt: str) -> list[str]:
        """Returns those that are new."""
        fresh = [secret for secret in set(secrets) - self._keys.keys() if secret]
        for secret in fresh:
            self._by_key[hashlib.sha256(as_bytes(salt + secret)).hexdigest()[:16]] = secret
        if fresh:
            self._keys = {
                secret: key for key, secret in sorted(self._by_key.items(), key=lambda item: -len(item[1]))
            }
        return fresh

    def mask(self, text: str) -> str:
        for secret, key in self._keys.items():
            if len(secret) >= _SHORTEST_PART or secret == text:
                text = text.replace(secret, f"[secret {key}]")
        return text

    def unmask(self, text: str) -> str | None:
        """None if it holds a secret of another kernel's."""
        try:
            return _MASK.sub(lambda found: self._by_key[found[1]], text)
        except KeyError:
            return None

    def mask_bytes(self, data: bytes) -> list[Any] | None:
        """Its pieces, with a (key, length) in the place of each secret. None if it holds none."""
        known = {as_bytes(secret): key for secret, key in self._keys.items() if len(secret) >= _SHORTEST_PART}
        if not any(secret in data for secret in known):
            return None
        pieces = re.split(b"(%b)" % b"|".join(map(re.escape, known)), data)
        return [(known[piece], len(piece)) if piece in known else piece for piece in pieces]

    def unmask_bytes(self, pieces: list[Any]) -> tuple[bytes, bool]:
        """The bytes, and whether they are whole. Stars keep the length, which compiled code depends on."""
        parts, is_whole = [], True
        for piece in pieces:
            if isinstance(piece, tuple):
                key, length = piece
                is_whole &= key in self._by_key
                piece = as_bytes(self._by_key.get(key, "*" * length))
            parts.append(piece)
        return b"".join(parts), is_whole


def as_bytes(text: str) -> bytes:
    """As pickle writes it."""
    return text.encode(errors="surrogatepass")
