"""Did a script of `%guard repro` fail as its cell did?"""

from __future__ import annotations

import re

from colabguard.diagnosis.deaths import how_it_ended, signal_name
from colabguard.diagnosis.rules import RULES, match
from colabguard.model.commands import NOT_FINITE
from colabguard.model.evidence import Attempt
from colabguard.model.script_trial import ScriptError, ScriptTrial


def reproduces(first: Attempt, trial: ScriptTrial) -> bool:
    report, raised, code = first.report, first.evidence.raised, trial.returncode
    if trial.survived:
        return False
    if first.evidence.stall:
        return code is None
    if first.nonfinite:
        return ScriptError("AssertionError", NOT_FINITE) in trial.errors
    if report.kind == "cuda":
        if (found := match(trial.output, RULES)) is None:
            return False
        rule, line = found
        return rule.cause == report.cause or any(line[-60:] in shown for shown in report.errors)
    if raised:
        gist = _gist(raised.message)
        return any(
            error.name == raised.name and _gist(error.message).startswith(gist) for error in trial.errors
        )
    if code is not None and code < 0:
        return signal_name(-code) == report.signal
    return code is not None and code == report.exit_code and not trial.errors


def what_it_did(trial: ScriptTrial) -> str:
    """Completes the sentence "In a fresh process it ..."."""
    if trial.returncode is None:
        return "did not end"
    if trial.survived:
        return "did not fail"
    last_line = trial.output.strip().rpartition("\n")[2][:200] if trial.returncode == 1 else ""
    return how_it_ended(trial.returncode) + (f" ({last_line})" if last_line else "")


def _gist(message: str) -> str:
    """The start of a message, without sizes, ids and addresses."""
    return re.sub(r"\d+", "", message.partition("\n")[0])[:64].rstrip()
