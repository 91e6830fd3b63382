"""Notebook process: a run so far, for the live view."""

from __future__ import annotations

import time

from colabguard.diagnosis import nonfinite
from colabguard.diagnosis.freezes import BUILDING, notice, stopping
from colabguard.model.evidence import Progress
from colabguard.model.report import Report
from colabguard.rundir import scoreboard
from colabguard.supervisor.evidence.curves import Curves
from colabguard.supervisor.monitor.monitor import Monitor
from colabguard.supervisor.process.child import Child
from colabguard.supervisor.process.probes import Probe


def progress_of(
    child: Child, curves: Curves, monitor: Monitor, probe: Probe, spared: Report | None
) -> Progress:
    """`spared` is the report on a child that went on computing after Stop."""
    spared = spared if monitor.is_spared else None
    board, words, waiting = child.board, child.board.words, None
    if monitor.interrupts:
        waiting = stopping(monitor.seconds_until_kill, is_spared=spared is not None)
    elif child.is_building:
        waiting = BUILDING
    elif monitor.is_suspended:
        waiting = f"The child (pid {probe.pid}) is suspended. Interrupt the cell to end the wait."
    elif stall := monitor.stall_to_notice():
        waiting = notice(stall, probe.running_ops(), words[scoreboard.LINE])
    found = None if monitor.interrupts else monitor.state.nonfinite
    notices = [waiting, nonfinite.notice(found) if found and monitor.goes_on_after_nan else None]
    snapshot_time = words[scoreboard.SNAPSHOT_TIME] / 1000
    return Progress(
        seconds=monitor.seconds,
        phase=board.phase,
        good_steps=words[scoreboard.GOOD_STEPS],
        last_step=curves.last,
        rate=None if waiting else curves.rate,
        curves=curves.points(),
        memory=monitor.memory.used,
        device_memory=words[scoreboard.DEVICE_MEMORY],
        snapshot_age=time.time() - snapshot_time if snapshot_time else None,
        failed_snapshots=words[scoreboard.FAILED_SNAPSHOTS],
        moved=words[scoreboard.MOVED],
        to_move=words[scoreboard.TO_MOVE],
        notice=" ".join(filter(None, notices)) or None,
        report=spared,
        is_urgent=child.is_building,
        trains=bool(words[scoreboard.TRAINS]),
        total_steps=board.expected_steps,
    )
