"""Verdicts on a child, or on one of its workers, that died by itself."""

from __future__ import annotations

import dataclasses
import re
import signal

from colabguard.diagnosis.causes import explain_recursion
from colabguard.diagnosis.draft import Draft
from colabguard.diagnosis.rules import FAULTS, match, rule_for
from colabguard.model.evidence import Evidence, Subprocess
from colabguard.model.findings import Raised, Scene
from colabguard.model.report import BadSample, Op, Stack, innermost_own, with_empty_input
from colabguard.model.units import MIB, size_text

_DEATH = re.compile(
    r"DataLoader worker \(pid(?:\(s\))? (\d{1,10})[\d, ]{0,400}\) (?:is killed|exited unexpectedly)"
)
_SIGNAL = re.compile(r"killed by signal: ([A-Za-z /-]{1,40})|terminated with signal (SIG[A-Z]{1,8})")
_CODE = re.compile(r"with exit code (\d{1,3})")
_POOLS = ("BrokenProcessPool", "ProcessExitedException", "TerminatedWorkerError")
_SIGNALS = {signal.strsignal(number): number.name for number in signal.Signals}


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def how_it_ended(returncode: int | None) -> str:
    code = returncode or 0
    return f"died of {signal_name(-code)}" if code < 0 else f"exited with code {code}"


def command_died(program: str, number: int, saw_oom_kill: bool) -> str:
    """Return the warning on a `!command` that died of a signal. Its own output has any Python stack."""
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
    """Guess the cause of a crash that no message explains from the running ops and their inputs."""
    if op := with_empty_input(running):
        draft.because(
            "empty-input",
            f"{op.path or op.name} was given an empty tensor, {' and '.join(op.empty_inputs)}",
            "Skip that call when a batch or a selection has no elements.",
        )
    elif any("sparse" in op.name.lower() for op in running):
        draft.explanation = "a sparse tensor holds an index outside its shape, which torch does not check"
        draft.advice = "Check sparse indices: `torch.sparse.check_sparse_tensor_invariants.enable()`."


def dead_worker(evidence: Evidence, raised: Raised) -> Draft | None:
    text = "\n".join([raised.message, *raised.chain])
    named = _DEATH.search(text)
    fatal = [process for process in evidence.subprocesses if process.fatal]
    # A worker that dies while it hands over a batch shows as a broken connection.
    cut_off = fatal and raised.name in (
        "EOFError",
        "ConnectionResetError",
        "ConnectionRefusedError",
        "FileNotFoundError",
    )
    if not (named or raised.name in _POOLS or cut_off):
        return None
    worker = _worker_behind(evidence, raised)
    told = _SIGNAL.search(text)
    code = _CODE.search(text)
    name = (told and (told[2] or _SIGNALS.get(told[1].strip()))) or (worker and worker.fatal) or None
    ending = f" of {name}" if name else f" with exit code {code[1]}" if code else ""
    loads_data = named or (worker and worker.role == "loader")
    draft = Draft(
        "worker", f"A {'DataLoader worker' if loads_data else 'worker process'} died{ending}", signal=name
    )
    draft.exit_code = int(code[1]) if code and not name else None
    draft.advice = "`num_workers=0` runs the same code in the cell itself." if loads_data else None
    if worker and worker.frames:
        draft.other_stacks.append(Stack(f"The worker (pid {worker.pid})", worker.frames))
        draft.origin = innermost_own(worker.frames)
    if name == "SIGBUS":
        _bus_error(draft, evidence, worker)
    elif name == "SIGKILL" and evidence.memory.oom_killed:
        draft.observations.append("Linux counted an out-of-memory kill during this cell.")
        draft.because(
            "out-of-memory", "the worker ran out of memory", "Use fewer workers, or load smaller items."
        )
    elif name == "SIGKILL":
        draft.observations.append("SIGKILL leaves no stack. There is no sign that memory ran out.")
    elif found := match(evidence.native_output, FAULTS):
        draft.follows(found[0])
    elif worker and name == "SIGSEGV":
        explain_recursion(draft, worker.frames)
    return draft


def _worker_behind(evidence: Evidence, raised: Raised) -> Subprocess | None:
    named = _DEATH.search("\n".join([raised.message, *raised.chain]))
    ours = [process for process in evidence.subprocesses if named and process.pid == int(named[1])]
    return next(iter(ours or [process for process in evidence.subprocesses if process.fatal]), None)


def scene_in_worker(evidence: Evidence, raised: Raised) -> Scene:
    """Return the scene of what a dead worker was loading. The cell's own batch is an earlier one."""
    worker = _worker_behind(evidence, raised)
    if worker is None or worker.batch is None:
        return Scene()
    source = evidence.scene.batches[0].source if len(evidence.scene.batches) == 1 else worker.batch.source
    is_its_fault = worker.sample is not None and worker.fatal
    return Scene(
        batches=[dataclasses.replace(worker.batch, source=source)],
        sample=BadSample(worker.sample or 0, source) if is_its_fault else None,
    )


def _bus_error(draft: Draft, evidence: Evidence, worker: Subprocess | None) -> None:
    """Decide whether a worker's SIGBUS came from full shared memory or from a truncated file.

    torch blames shared memory for every SIGBUS.
    """
    free = evidence.memory.shm_free
    total = evidence.memory.shm_total
    sharing = worker is None or not worker.frames or worker.frames[-1].file.startswith("torch/")
    if free is not None and total is not None:
        draft.observations.append(
            f"/dev/shm had at least {size_text(free)} of {size_text(total)} free when measured."
        )
        # One batch can fill a small one between two looks.
        if worker and free > 64 * MIB and not (sharing and free < 1024 * MIB):
            draft.because(
                "mapped-file-truncated",
                "shared memory was not full, so a file that the worker had mapped was probably cut short",
                "Check that the data file is complete, and that nothing rewrites it while it is mapped.",
            )
            return
    draft.follows(rule_for("shared-memory-full"))
