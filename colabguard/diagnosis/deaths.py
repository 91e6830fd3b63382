"""Verdicts on a child that died by itself, or was stopped for its memory."""

from __future__ import annotations

import signal

from colabguard.diagnosis.draft import Draft
from colabguard.model.evidence import Evidence, Memory
from colabguard.model.findings import Holder
from colabguard.model.report import Op, with_empty_input
from colabguard.model.units import counted, size_text

_MEANINGS = {
    "SIGSEGV": "native code touched memory that it may not",
    "SIGABRT": "native code gave up on an error",
    "SIGBUS": "a mapped file was shorter than its mapping, or shared memory ran out",
    "SIGFPE": "native code divided an integer by zero",
    "SIGILL": "native code used an instruction that this CPU lacks",
    "SIGKILL": "something outside killed the process; there is no sign that memory ran out",
    "SIGTERM": "something asked the process to end",
}


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def how_it_ended(returncode: int | None) -> str:
    code = returncode or 0
    return f"died of {signal_name(-code)}" if code < 0 else f"exited with code {code}"


def death(evidence: Evidence) -> Draft:
    code = evidence.returncode or 0
    if code >= 0:
        draft = Draft("exit", f"Exited with code {code}", exit_code=code)
        draft.observations.append(
            "Something called exit() or os._exit(), which ends a kernel without an exception."
        )
        return draft
    name = signal_name(-code)
    if name == "SIGKILL" and evidence.memory.oom_killed:
        draft = Draft("memory", "Killed for want of memory (SIGKILL)", signal=name)
        draft.observations.append("Linux counted an out-of-memory kill during this cell.")
        return explain_memory(draft, evidence.memory)
    verb = "Killed by" if name in ("SIGKILL", "SIGTERM") else "Crashed with"
    draft = Draft("crash", f"{verb} {name}", signal=name)
    if name in _MEANINGS:
        draft.observations.append(f"{name} means that {_MEANINGS[name]}.")
    failed = next((thread for thread in evidence.threads if thread.current), None)
    if evidence.threads and not (failed and failed.main):
        draft.observations.append(
            f"It happened on {f'thread {failed.name!r}' if failed else 'a native thread'}."
        )
    return draft


def guess_from_inputs(draft: Draft, running: list[Op]) -> None:
    """For a crash that no message explains."""
    if with_empty_input(running):
        draft.because(
            "empty-input", "an input is empty", "Skip that call when a batch or a selection has no elements."
        )
    elif any("sparse" in op.name.lower() for op in running):
        draft.explanation = "a sparse tensor holds an index outside its shape, which torch does not check"
        draft.advice = "Check sparse indices: `torch.sparse.check_sparse_tensor_invariants.enable()`."


def stopped_for_memory(evidence: Evidence) -> Draft:
    limit = size_text(evidence.memory.limit or 0)
    where = (
        f"at --max-memory {limit}"
        if evidence.stop == "max-memory"
        else f"just before memory ({limit}) ran out"
    )
    return explain_memory(Draft("memory", f"Stopped {where}"), evidence.memory)


def explain_memory(draft: Draft, memory: Memory) -> Draft:
    growth = ""
    if memory.per_step or memory.per_second:
        rate, unit = (memory.per_step, "step") if memory.per_step else (memory.per_second or 0, "second")
        growth = f", growing by {size_text(rate)} per {unit}"
    draft.observations.append(f"The cell and its subprocesses used {size_text(memory.used)}{growth}.")
    holders = list(map(what_it_holds, memory.holders))
    draft.observations += [f"{holder}." for holder in holders[1:]]
    if holders and memory.holders[0].holds != "data":
        draft.because("graphs-kept", holders[0], "Keep `loss.item()` or `.detach()`, not the tensor itself.")
    else:
        holder = holders[0] if holders else "the cell needs more memory than it may have"
        draft.because(
            "out-of-memory", holder, "Keep less of each step, use smaller batches, or use fewer workers."
        )
    return draft


def what_it_holds(holder: Holder) -> str:
    name, about = f"`{holder.name}`", f"about {size_text(holder.size)}"
    if holder.holds == "graphs":
        return (
            f"{name} holds {counted(holder.items or 0, 'tensor')} that keep their autograd graphs ({about})"
        )
    if holder.holds == "growing graph":
        return f"{name} keeps a growing autograd graph ({about})"
    return f"{name} holds {about}" + ("" if holder.items is None else f" in {counted(holder.items, 'item')}")
