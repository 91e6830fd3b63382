"""Which known error, if any, is behind a failure, and which lines show it."""

from __future__ import annotations

import re

from colabguard.diagnosis.rules import BY_CAUSE, MISTAKES, RULES, UNKNOWN_ASSERT, Rule, match
from colabguard.model.evidence import Evidence
from colabguard.model.report import Op
from colabguard.model.units import counted

_LAST_LINES = 8
# What every CUDA error says, whatever it is. In a guarded cell the advice in it has been followed.
_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):\n(?:  .*\n)*", re.MULTILINE)
_BOILERPLATE = re.compile(
    r"CUDA kernel errors might be|For debugging consider|Compile with `TORCH_USE_CUDA_DSA|"
    r"Search for `cuda|frame #\d"
)


def find(evidence: Evidence, running: list[Op]) -> tuple[Rule, str] | None:
    """An assert line outranks the exception, which is often only cuBLAS or cuDNN tripping over it."""
    said, raised = [], evidence.raised
    if raised:
        said = [str(raised), *raised.chain]
    if evidence.ending and evidence.ending.device_error:
        said.append(evidence.ending.device_error)
    if evidence.asserts:
        rule, line = match("\n".join(evidence.asserts), MISTAKES) or (UNKNOWN_ASSERT, "")
        return _refine(rule, running)._replace(sticky=True), line
    found, written = match("\n".join(said), RULES), match(evidence.native_output, RULES)
    if written and (found is None or _vagueness(found[0]) > _vagueness(written[0])):
        found = written
    return found and (_refine(found[0], running), found[1])


def _vagueness(rule: Rule) -> int:
    return {"cublas-error": 2, "cudnn-error": 2, UNKNOWN_ASSERT.cause: 1}.get(rule.cause, 0)


def _refine(rule: Rule, running: list[Op]) -> Rule:
    """Several ops share one kernel or one message."""
    names = " ".join(op.name for op in running if op.role == "op")
    if rule.cause == "gather-index-out-of-range" and "embedding" in names:
        return BY_CAUSE["embedding-index-out-of-range"]
    if rule.cause == "tensor-index-out-of-range" and ("gather" in names or "scatter" in names):
        return BY_CAUSE["gather-index-out-of-range"]
    return rule


def assert_lines(asserts: dict[str, int]) -> list[str]:
    return [
        line + (f" (and {counted(count - 1, 'more GPU thread')})" if count > 1 else "")
        for line, count in asserts.items()
    ]


def without_python_frames(text: str) -> str:
    """Of a subprocess's traceback, only the exception is an error line."""
    return _TRACEBACK.sub("", text)


def last_lines(text: str, most: int = _LAST_LINES) -> list[str]:
    """Of a line that a progress bar rewrote, only what was last visible."""
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n")[-400:])
    return [line[:2000] for line in lines if line.strip() and not _BOILERPLATE.search(line)][-most:]
