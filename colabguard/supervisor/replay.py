"""Notebook process: run a failed cell again in a fresh child, to find where its failure began."""

from __future__ import annotations

import bisect
import dataclasses
from typing import Any

from colabguard.diagnosis.rules import MISTAKES, match
from colabguard.diagnosis.verdict import diagnose
from colabguard.model.codec import decode
from colabguard.model.errors import GuardError
from colabguard.model.evidence import Evidence
from colabguard.model.options import Cadence
from colabguard.model.report import Frame, Op, Report
from colabguard.model.request import Finding, Goal, Replay
from colabguard.supervisor.children import wait_until_idle
from colabguard.supervisor.collect import collect
from colabguard.supervisor.failure import Failure
from colabguard.supervisor.guard import Guard
from colabguard.supervisor.watch import Listener

_TRACING_COST = 10  # a traced step may take this many times longer before the replay is given up


@dataclasses.dataclass
class Rerun:
    evidence: Evidence
    report: Report
    events: dict[str, Any]
    start: int  # the step that it began at

    @property
    def step(self) -> int:
        return (self.evidence.stopped_nonfinite or self.report).good_steps

    def fails_like(self, failure: Failure) -> bool:
        first, again = failure.evidence, self.evidence
        if failure.nonfinite:
            return again.nonfinite is not None
        kinds = {failure.report.kind, self.report.kind}
        alike = len(kinds) == 1 or (first.stall is not None and kinds <= {"hang", "slow", "interrupted"})
        names = {evidence.raised.name for evidence in (first, again) if evidence.raised}
        return alike and len(names) < 2


def rerun(guard: Guard, failure: Failure, replay: Replay, listener: Listener) -> Rerun:
    """Nothing comes back from it but evidence."""
    first, request = failure.evidence, failure.request
    if first.phase != "run" and not first.variables_kept:
        raise GuardError("That run failed outside the cell's own code, so there is no step to replay.")
    snapshots = failure.run.snapshots()
    nearest = next(
        (s for s in snapshots if s.info.resumable and s.info.step.count <= replay.step and s.is_intact()),
        None,
    )
    if first.stall:
        step_timeout = 3 + 1.2 * max(min(first.stall.seconds, 60), first.longest_step)
    else:
        step_timeout = 60 + _TRACING_COST * max(
            first.longest_step, first.seconds if not first.good_steps else 0
        )
    if request.options.step_timeout and not first.stall:
        step_timeout = min(step_timeout, _TRACING_COST * request.options.step_timeout)
    options = dataclasses.replace(
        request.options,
        timeout=step_timeout + 60 + 3 * first.seconds,
        step_timeout=step_timeout,
        nan="stop" if replay.goal == "nonfinite" or replay.nonfinite else "off",
        snapshots=Cadence(enabled=False),
    )
    request = dataclasses.replace(
        request, options=options, changes=None, snapshots=None, allow_stdin=False,
        resume=str(nearest.folder) if nearest else request.resume,
        replay=dataclasses.replace(replay, own_snapshot=nearest is not None),
    )  # fmt: skip
    child = guard.children.take_unused(options.blocking)
    try:
        wait_until_idle(child, listener)
        watch = guard.submit(child, request, failure.header, listener)
        watch.follow()
        evidence = collect(watch, request.cell, guard.sources)
    finally:
        child.close()
    if watch.was_interrupted:
        raise KeyboardInterrupt
    if problem := watch.events.get("refused") or watch.events.get("fault", [None])[0]:
        raise GuardError(f"The cell could not be replayed: {problem}")
    return Rerun(evidence, diagnose(evidence), watch.events, nearest.info.step.count if nearest else 0)


def why(guard: Guard, failure: Failure, listener: Listener) -> Report:
    """The failure's report, with what a replay adds to it."""
    report = failure.report
    if report.kind == "memory" or (report.kind == "interrupted" and not failure.evidence.stall):
        raise GuardError(
            "A replay adds nothing to that report: the cell was stopped, and did not fail by itself."
        )
    goal: Goal = "nodes"
    if failure.nonfinite:
        goal = "nonfinite"
    elif report.kind == "cuda":
        goal = "cpu"
    again = rerun(guard, failure, Replay(failure.step, goal), listener)
    start = f"from the snapshot of step {again.start}" if again.start else "from the start of the cell"
    if not (alike := again.fails_like(failure)) or again.step != failure.step:
        if alike:
            text = f"It failed in the same way, {start}, but in step {again.step}."
        elif again.report.kind == "ok":
            text = f"It did not happen again, {start}; it got past that step."
        else:
            text = f"It did not happen again, {start}; instead: {again.report.headline}."
        return dataclasses.replace(
            report, replay=[text, "It may depend on timing, on a file, or on memory layout."]
        )
    lines = [f"It happened again, {start}."]
    told = again.events.get("finding")
    finding = decode(Finding, told) if told else _without_tracer(again, goal)
    if finding is None:
        return dataclasses.replace(report, replay=lines)
    origin = guard.sources.frame(finding.origin) if finding.origin else report.origin
    report = dataclasses.replace(report, replay=[*lines, finding.text], origin=origin)
    if goal == "cpu" and (found := match(finding.text, MISTAKES)):
        rule = found[0]
        return dataclasses.replace(
            report, cause=rule.cause, explanation=finding.culprit or rule.explanation, advice=rule.advice
        )
    if finding.cause and finding.cause != report.cause:
        return dataclasses.replace(
            report, cause=finding.cause, explanation="it arrived in the batch", advice=None
        )
    return report


def _failing_node(again: Rerun) -> Op | None:
    stall = again.evidence.stall
    if again.report.kind == "slow" and stall and stall.hotspots and stall.hotspots[0].node:
        return stall.hotspots[0].node
    return next((op for op in again.report.running if op.role == "node"), None)


def _line_of(node: Op, table: list[Any]) -> Frame | None:
    """The forward line that made a node. See `Lines.table` in the child."""
    index = bisect.bisect_right(table, node.sequence, key=lambda row: row[0]) - 1
    return Frame(*table[index][1:]) if index >= 0 and table[index][1] else None


def _without_tracer(again: Rerun, goal: Goal) -> Finding | None:
    """What the notebook works out by itself, as the child did not live to tell."""
    node = _failing_node(again)
    origin = _line_of(node, again.events.get("lines", [])) if node else None
    if goal == "cpu":
        return Finding("Up to the failure, the step runs on the CPU, so this is specific to CUDA.", origin)
    return (
        Finding(f"The origin line made the backward node {node.name}.", origin) if node and origin else None
    )
