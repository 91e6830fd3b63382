"""Notebook process: gather all that was seen of a run into one `Evidence`."""

from __future__ import annotations

import dataclasses
import time

from colabguard.model.codec import decode
from colabguard.model.evidence import Evidence
from colabguard.model.report import Frame, Op
from colabguard.model.request import Cell, Ending, NonFinite
from colabguard.rundir import board as words
from colabguard.rundir import ring
from colabguard.rundir.board import Board
from colabguard.rundir.runs import Run
from colabguard.rundir.snapshots import Snapshot
from colabguard.supervisor import stacks
from colabguard.supervisor.curves import Curves
from colabguard.supervisor.sources import Sources
from colabguard.supervisor.watch import Watch


def collect(watch: Watch, cell: Cell, sources: Sources) -> Evidence:
    child, events = watch.child, watch.events
    evidence = Evidence(
        options=dataclasses.replace(watch.options, blocking=child.blocks_launches),
        phase=child.board.phase if "accepted" in events else "start",
        seconds=time.monotonic() - watch.started,
        stop=watch.stop,
        native_output=watch.transcript.native,
        output=watch.transcript.output,
        asserts=watch.transcript.asserts.counts(),
        stall=watch.stall,
        longest_step=watch.stalls.longest,
        versions=dict(child.versions),
        notes=[*watch.warnings, *events.get("notes", ())],
    )
    if "ending" in events:
        ending = decode(Ending, events["ending"])
        raised = ending.raised and dataclasses.replace(
            ending.raised, stack=sources.stack(ending.raised.stack)
        )
        evidence.ending = dataclasses.replace(ending, raised=raised)
    if "nonfinite" in events:
        nonfinite = decode(NonFinite, events["nonfinite"])
        evidence.nonfinite = dataclasses.replace(nonfinite, stack=sources.stack(nonfinite.stack))
    if not (watch.has_finished or watch.stop or watch.device_is_dead):
        evidence.returncode = child.process.returncode
    if "running" in events:
        _add_steps(evidence, child.board, watch.curves)
        if line := child.board.words[words.LINE]:
            evidence.line = sources.frame(Frame(cell.program_file, line, "<module>"))
    if watch.has_finished and not evidence.nonfinite and not (evidence.ending and evidence.ending.raised):
        return evidence
    evidence.memory = watch.memory.summary(watch.stop, events.get("holders", []))
    found, evidence.running = watch.stacks, watch.running
    if found is None or evidence.returncode is not None:
        found = stacks.of_the_dead(child.folder, watch.pid, sources)
    evidence.threads, evidence.subprocesses = found.threads, found.subprocesses
    evidence.native_frames = found.native_frames
    if "running" in events:
        evidence.recent = ring.recent(child.ring)
        if evidence.returncode is not None:
            evidence.running = _running_at_death(ring.read_lanes(child.ring), found)
    return evidence


def _running_at_death(lanes: list[ring.Lane], found: stacks.Stacks) -> list[Op]:
    """A Python thread answers for itself. A thread of OpenMP or gloo works for another's op."""
    own = ring.running(lanes, found.failed_thread)
    in_python = any(thread.current for thread in found.threads)
    return own if own or (in_python and found.failed_thread) else ring.running(lanes)


def _add_steps(evidence: Evidence, board: Board, curves: Curves) -> None:
    evidence.good_steps, evidence.curves = max(0, board.words[words.GOOD_STEPS]), curves.points()
    evidence.failed_snapshots = max(0, board.words[words.FAILED_SNAPSHOTS])
    evidence.last_step = curves.last if curves.last and curves.last.count <= evidence.good_steps else None


def add_snapshot(evidence: Evidence, snapshots: list[Snapshot]) -> None:
    if snapshots:
        evidence.snapshot = snapshots[0].info.step
        evidence.resumable = any(snapshot.info.resumable for snapshot in snapshots)


def collect_lost(run: Run) -> Evidence:
    """From what the keeper or the last heartbeat saved."""
    memory, posted = run.last_seen()
    board = Board(posted)
    evidence = Evidence(run=run.name, lost=True, phase=board.phase if posted else "send")
    curves = Curves(board)
    curves.update(256)
    _add_steps(evidence, board, curves)
    add_snapshot(evidence, run.snapshots())
    if evidence.snapshot and evidence.snapshot.count > evidence.good_steps:
        evidence.good_steps, evidence.last_step = evidence.snapshot.count, evidence.snapshot
    if evidence.phase in ("run", "snapshot"):
        evidence.running, evidence.recent = ring.running(ring.read_lanes(memory)), ring.recent(memory)
    if 0 < (line := board.words[words.LINE]) <= len(lines := run.info.source.split("\n")):
        evidence.line = Frame(f"Cell [{run.info.cell}]", line, "<module>", lines[line - 1].strip())
    return evidence
