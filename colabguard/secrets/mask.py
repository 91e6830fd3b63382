"""Keep secrets out of what is stored, by keys that stand for them, and out of what is shown."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from colabguard.model.report import Report
from colabguard.model.secret import CertainSecrets, Places
from colabguard.secrets.recognise import in_text, texts_in

_SHORTEST_PART = 8  # a shorter secret counts only where it is the whole string
_MASK = re.compile(r"\[secret ([0-9a-f]{16})\]")
_BYTES = (bytes, bytearray, pickle.PickleBuffer)

Values = Mapping[str, str]  # the secret for each key

HIDDEN = "[hidden]"
_SHORTEST_CUT = 200
_OURS = ("kind", "phase", "run", "cause", "signal", "role", "versions", "dtypes", "dtype", "devices")


class Vault:
    """The certain secrets that this process knows. It iterates over them longest first."""

    def __init__(self) -> None:
        self.salt = os.urandom(16).hex()
        self.values: dict[str, str] = {}  # by key, oldest first
        self._keys: dict[str, str] = {}  # by secret, longest first

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, secret: str) -> bool:
        return secret in self._keys

    def oldest_first(self) -> list[str]:
        return list(self.values.values())

    def add(self, secrets: Iterable[str]) -> None:
        self.values |= {_digest(self.salt + secret): secret for secret in secrets if secret not in self}
        longest_first = sorted(self.values.items(), key=lambda item: -len(item[1]))
        self._keys = {secret: key for key, secret in longest_first}

    def follow(self, notebooks: CertainSecrets) -> None:
        """Take on the notebook's secrets and its keys. Only the child calls this."""
        own = self.oldest_first()
        self.salt = notebooks.salt
        self.values = {}
        self._keys = {}
        self.add([*notebooks.values, *own])

    def mask(self, text: str) -> str:
        for secret in self._within(text):
            text = text.replace(secret, f"[secret {self._keys[secret]}]")
        return text

    def _within(self, text: str) -> list[str]:
        return [each for each in self._keys if each in text and (len(each) >= _SHORTEST_PART or each == text)]

    def masked(self, obj: object) -> list[Any] | None:
        """Return what a pickle holds in the place of a string or of bytes, or None if it has no secret."""
        if type(obj) is str:
            return None if (text := self.mask(obj)) == obj else [text]
        if not (self._keys and isinstance(obj, _BYTES) and type(obj) in _BYTES):
            return None
        view = memoryview(obj)
        data = obj if isinstance(obj, bytes) else view.tobytes()
        known = {as_bytes(secret): key for secret, key in self._keys.items() if len(secret) >= _SHORTEST_PART}
        if not any(secret in data for secret in known):
            return None
        pieces = re.split(b"(%b)" % b"|".join(map(re.escape, known)), data)
        return [view.readonly, *((known[piece], len(piece)) if piece in known else piece for piece in pieces)]

    def places_in(self, variables: Mapping[str, object]) -> Places:
        """Return where these variables and the environment hold each secret."""
        places: Places = {}
        for place, value in self._by_place(variables).items() if self._keys else ():
            if value in self:
                places.setdefault(self._keys[value], []).append(place)
        return places

    def live_values(self, places: Places, variables: Mapping[str, object], *, renews: bool) -> Values:
        """Return the secret for each key of a file that was stored with these places.

        With `renews`, one that this kernel knows gives way to a newer one that has replaced it everywhere.
        """
        values = dict(self.values)
        now = self._by_place(variables) if places else {}
        ages = {secret: age for age, secret in enumerate(self.oldest_first())}
        for key, old_places in places.items():
            live = {now[place] for place in old_places if now.get(place)}
            if len(live) != 1:
                continue
            (value,) = live
            if key not in values or (renews and ages.get(value, len(ages)) > ages[values[key]]):
                values[key] = value
        return values

    def _by_place(self, variables: Mapping[str, object]) -> dict[str, str]:
        """Return the strings near the variables. A secret within one has a place of its own."""
        found: dict[str, str] = {}
        environment = {f"${name}": value for name, value in os.environ.items()}
        with contextlib.suppress(RuntimeError, AttributeError):  # a thread changed a dict, or it is a proxy
            for text in texts_in({**environment, **variables}.items()):
                for part in (text.value.strip(), *self._within(text.value)):
                    around = _MASK.sub("", self.mask(text.value.replace(part, ""))).strip()
                    found[_digest(f"{text.place} {around}")] = part
        return found


def unmask(text: str, values: Values) -> str | None:
    """Return the text with its secrets put back, or None if one of them is not among the values."""
    try:
        return _MASK.sub(lambda found: values[found[1]], text)
    except KeyError:
        return None


def unmask_bytes(pieces: list[Any], values: Values) -> tuple[bytes, bool]:
    """Return the bytes, and whether they are whole. Stars keep the length, which compiled code depends on."""
    parts = []
    is_whole = True
    for piece in pieces:
        if isinstance(piece, tuple):
            key, length = piece
            piece = as_bytes(values.get(key, ""))
            if len(piece) != length:
                piece = b"*" * length
                is_whole = False
        parts.append(piece)
    return b"".join(parts), is_whole


def as_bytes(text: str) -> bytes:
    """Encode text as pickle does."""
    return text.encode(errors="surrogatepass")


def _digest(text: str) -> str:
    return hashlib.sha256(as_bytes(text)).hexdigest()[:16]


def redact_text(text: str, secrets: Sequence[str]) -> str:
    """Hide these secrets, which come longest first, and any other that the text gives away."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
        # A long line may have been cut in the middle of one.
        if (
            len(text) >= _SHORTEST_CUT
            and (at := text.rfind(secret[:4])) >= 0
            and secret.startswith(text[at:])
        ):
            text = text[:at] + HIDDEN
    for secret in sorted({found.value for found in in_text(text)}, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def redact(report: Report, secrets: Sequence[str]) -> Report:
    def clean(value: Any) -> Any:
        if isinstance(value, str):
            return redact_text(value.encode(errors="replace").decode(), secrets)
        if isinstance(value, list):
            return list(map(clean, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(
                value, **{k: clean(v) for k, v in vars(value).items() if k not in _OURS}
            )
        return value

    cleaned: Report = clean(report)
    return cleaned
