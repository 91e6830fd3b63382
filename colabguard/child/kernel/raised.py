"""Child process: what to tell the notebook of the exception that ended a cell."""

from __future__ import annotations

from colabguard.child import frames
from colabguard.child.values import first_answer
from colabguard.log import BestEffort
from colabguard.model.findings import Raised
from colabguard.model.report import Op


def summarise(
    error: BaseException, traceback: list[str], running: list[Op], *, can_read_values: bool
) -> Raised:
    """`can_read_values` is False once the GPU's context is dead."""
    chain, behind = list[str](), error.__cause__ or error.__context__
    while behind is not None and len(chain) < 5:
        chain.append(f"{type(behind).__name__}: {_text(behind)}")
        behind = behind.__cause__ or behind.__context__
    culprit = None
    if can_read_values:
        with BestEffort("finding the value at fault"):
            culprit = first_answer(lambda support: support.culprit(error))
    stack = [frames.as_frame(entry.tb_frame, entry.tb_lineno) for entry in frames.walk(error.__traceback__)]
    ends = stack[:100] + stack[100:][-100:]  # of a runaway recursion
    cls = type(error)
    return Raised(cls.__name__, cls.__module__, _text(error), traceback, ends, running, chain, culprit)


def _text(error: BaseException) -> str:
    try:
        return str(error)[:20_000]
    except Exception:  # the user's own `__str__`
        return ""
