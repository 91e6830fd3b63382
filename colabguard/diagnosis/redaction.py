"""Take secrets out of text, and out of every string of a report."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from colabguard.model.report import Report

HIDDEN = "[hidden]"
# Not `pad_token` or `sort_key`, which hold no secrets in this trade.
SECRET_NAME = re.compile(
    r"(?i)secret|passw|credential|api_?key|access_?key|private_?key|^(?:hf_|auth_|api_|access_|github_|gh_|my_)?token$"
    r"|(?-i:TOKEN|_KEY$|_AUTH$|_PASS$)"
)
_ISSUED = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,200}|sk-[\w-]{20,300}|gh[pousr]_\w{20,200}|github_pat_\w{20,200}|AKIA[0-9A-Z]{16}"
    r"|AIza[\w-]{30,60}|xox[abp]-[\w-]{10,200})|(?<=://)[^\s/:@]{1,100}:[^\s/@]{1,200}(?=@)"
)
_LITERAL = re.compile(r"""\b(\w{1,60})(["']?\]? ?[=:] ?)(["'])[^"'\n]{6,400}\3""")
_OURS = ("kind", "phase", "run", "cause", "signal", "role", "versions", "dtypes", "devices")


def redact_text(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return _LITERAL.sub(_hide_literal, _ISSUED.sub(HIDDEN, text))


def _hide_literal(found: re.Match[str]) -> str:
    return f"{found[1]}{found[2]}{found[3]}{HIDDEN}{found[3]}" if SECRET_NAME.search(found[1]) else found[0]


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
