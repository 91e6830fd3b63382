"""Take secrets out of text, and out of every string of a report."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from colabguard.model.report import Report
from colabguard.secrets.recognise import in_text

HIDDEN = "[hidden]"
_SHORTEST_CUT = 200
_OURS = ("kind", "phase", "run", "cause", "signal", "role", "versions", "dtypes", "dtype", "devices")


def redact_text(text: str, secrets: Sequence[str]) -> str:
    """Hides these secrets, which come longest first, and any other that the text gives away."""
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
