"""Secrets, as the two processes tell each other of them."""

from __future__ import annotations

from dataclasses import dataclass, field

Places = dict[str, list[str]]  # by the key of a masked secret: a hash of each place that held it


@dataclass(frozen=True)
class Secret:
    """A string that may be a secret. A certain one reaches no stored file. Reports hide the guesses too."""

    value: str = field(repr=False)
    is_certain: bool
    name: str = ""  # that it went under


@dataclass(frozen=True)
class CertainSecrets:
    """The certain secrets that the notebook knows, oldest first."""

    salt: str = ""  # for the keys that stand for them
    values: list[str] = field(default_factory=list, repr=False)
