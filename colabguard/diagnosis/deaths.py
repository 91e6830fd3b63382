"""Verdicts on a process that died by itself."""

from __future__ import annotations

import signal

from colabguard.diagnosis.draft import Draft
from colabguard.model.evidence import Evidence
from colabguard.model.report import Op, with_empty_input


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def how_it_ended(returncode: int | None) -> str:
    code = returncode or 0
    return f"died of {signal_name(-code)}" if code < 0 else f"exited with code {code}"


def command_died(program: str, number: int, saw_oom_kill: bool) -> str:
    """For a `!command`, whose own output has any Python stack."""
    name = signal_name(number)
    if name != "SIGKILL":
        return f"{program} died of {name}. Memory did not run out. If it is Python, its stack is above."
    memory = (
        "Memory ran out: Linux counted an out-of-memory kill"
        if saw_oom_kill
        else "There is no sign that memory ran out"
    )
    return f"{program} was killed by SIGKILL, which leaves no stack. {memory}."


def death(evidence: Evidence) -> Draft:
    code = evidence.returncode or 0
    if code >= 0:
        draft = Draft("exit", f"Exited with code {code}", exit_code=code)
        draft.explanation = "something called exit() or os._exit(), which ends a kernel without an exception"
        return draft
    name = signal_name(-code)
    if name == "SIGKILL" and evidence.memory.oom_killed:
        draft = Draft("memory", "Killed for want of memory (SIGKILL)", signal=name)
        draft.observations.append("Linux counted an out-of-memory kill during this cell.")
        return draft
    verb = "Killed by" if name in ("SIGKILL", "SIGTERM") else "Crashed with"
    draft = Draft("crash", f"{verb} {name}", signal=name)
    if name == "SIGKILL":
        draft.explanation = "something outside killed the process; there is no sign that memory ran out"
    elif name == "SIGBUS":
        draft.explanation = "a mapped file was cut short or rewritten while in use, or shared memory ran out"
    failed = next((thread for thread in evidence.threads if thread.current), None)
    if evidence.threads and not (failed and failed.main):
        draft.observations.append(
            f"It happened on {f'thread {failed.name!r}' if failed else 'a native thread'}."
        )
    return draft


def guess_from_inputs(draft: Draft, running: list[Op]) -> None:
    """For a crash that no message explains."""
    if op := with_empty_input(running):
        draft.because(
            "empty-input",
            f"{op.path or op.name} was given an empty tensor, {' and '.join(op.empty_inputs)}",
            "Skip that call when a batch or a selection has no elements.",
        )
    elif any("sparse" in op.name.lower() for op in running):
        draft.explanation = "a sparse tensor holds an index outside its shape, which torch does not check"
        draft.advice = "Check sparse indices: `torch.sparse.check_sparse_tensor_invariants.enable()`."
