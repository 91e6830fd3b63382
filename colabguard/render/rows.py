"""What a report says, in order, for text, HTML and Markdown to lay out each in its own way."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from colabguard.model.evidence import Progress
from colabguard.model.report import Frame, Op, Report, innermost_own, with_empty_input
from colabguard.model.units import counted, duration_text, size_text


class Row(NamedTuple):
    """A labelled line of a report."""

    label: str
    text: str
    code: bool = False


class Section(NamedTuple):
    """A titled block of a report, such as a stack."""

    title: str
    lines: list[str]


def chain(ops: list[Op]) -> str:
    """Shapes are given for the innermost module and for each op, unless they repeat."""
    last_module = max((at for at, op in enumerate(ops) if op.role == "module"), default=-1)
    parts = []
    for at, op in enumerate(ops):
        repeats = at > 0 and op.shapes == ops[at - 1].shapes and ops[at - 1].role == "op"
        parts.append(
            op.name if at < last_module or repeats or (op.role == "node" and at + 1 < len(ops)) else str(op)
        )
    return " > ".join(parts)


def answer(report: Report) -> list[Row]:
    """The first lines: what was seen, then what is inferred."""
    rows = []
    if frame := innermost_own(report.stack):
        rows.append(Row(frame.place, frame.source, True))
    if report.running:
        rows.append(Row("Running", chain(report.running), True))
        if op := with_empty_input(report.running):
            rows.append(Row("Empty tensor", f"{' and '.join(op.empty_inputs)}, given to {op.name}", True))
    rows += [Row("Error", line, True) for line in report.errors]
    rows += [Row("Seen", text) for text in report.observations]
    if report.origin:
        rows.append(Row("Origin", f"{report.origin.place}: {report.origin.source}", True))
    rows += [Row("Replay", text) for text in report.replay]
    rows += [
        Row(label, text)
        for label, text in (("Likely cause", report.explanation), ("Try", report.advice))
        if text
    ]
    return [
        row._replace(label="") if at and rows[at - 1].label == row.label else row
        for at, row in enumerate(rows)
    ]


def stack_lines(frames: list[Frame], *, fold: bool) -> list[str]:
    lines = []
    for library, group in itertools.groupby(frames, lambda frame: frame.library):
        run = list(group)
        if library and fold and len(run) > 1:
            hidden, run = (run[:-1], run[-1:]) if run[-1] is frames[-1] else (run, [])
            packages = ", ".join(
                dict.fromkeys(frame.file.partition("/")[0] or "a library" for frame in hidden)
            )
            lines.append(f"... {counted(len(hidden), 'frame')} in {packages}")
        for frame, same in itertools.groupby(run):
            function = "" if frame.function == "<module>" else f", in {frame.function}"
            times = f"  ({count} times)" if (count := len(list(same))) > 1 else ""
            lines.append(f"{frame.place}{function}{': ' if frame.source else ''}{frame.source}{times}")
    return lines


def stacks(report: Report, *, fold: bool, own: bool = True) -> list[Section]:
    """`own` includes the stack of the cell itself. `fold` shortens each run of library frames to a line."""
    sections = [
        Section("Stack", stack_lines(report.stack if own else [], fold=fold)),
        *(Section(stack.title, stack_lines(stack.frames, fold=fold)) for stack in report.other_stacks),
        Section("Native frames", report.native_frames),
    ]
    return [section for section in sections if section.lines]


def versions(report: Report) -> str:
    return ", ".join(f"{name} {version}" for name, version in report.versions.items())


def footer(report: Report) -> str:
    return ", ".join(filter(None, (versions(report), f"run {report.run}")))


def can_replay(report: Report) -> bool:
    return report.kind not in ("ok", "lost", "interrupted", "memory") and report.phase == "run"


def afterwards(report: Report) -> list[str]:
    if report.kind == "ok":
        return list(report.notes)
    lines = []
    if report.kind != "lost":
        kept = "hold the work done so far" if report.variables_kept else "are as they were before this cell"
        lines.append(f"Your variables {kept}.")
    if report.failed_snapshots:
        left = f"The last good one is of step {report.snapshot.count}" if report.snapshot else "There is none"
        lines.append(f"The last {counted(report.failed_snapshots, 'attempt')} at a snapshot failed. {left}.")
    steps = []
    if report.snapshot:  # even if the variables were kept: only the snapshot has a function's own model
        steps.append(f"%guard restore (snapshot of step {report.snapshot.count})")
    if report.snapshot and report.resumable:
        steps.append("%%guarded --resume")
    if can_replay(report):
        steps += ["%guard repro"] if report.replay else ["%guard why", "%guard repro"]
    lines += [*report.notes, *([f"Next: {', '.join(steps)}"] if steps else [])]
    if report.snapshot and report.curves and "torch" in report.versions:
        lines.append("For the weights alone: %guard export weights.pt, which torch.load reads.")
    return lines


def progress_title(progress: Progress) -> str:
    return ("Replay. " if progress.replay else "") + _activity(progress)


def _activity(progress: Progress) -> str:
    if progress.phase == "start":
        return f"Starting the child, {duration_text(progress.seconds)}"
    if progress.phase in ("send", "return"):
        what = "Sending variables" if progress.phase == "send" else "Bringing changes back"
        moved = f"{size_text(progress.moved)} of {size_text(progress.to_move)}"
        return f"{what}, {moved if progress.to_move else duration_text(progress.seconds)}"
    last = f" (last good: {progress.last_step})" if str(progress.last_step or "") else ""
    total = f" of {progress.total_steps:,}" if progress.total_steps else ""
    return (
        f"Running: {counted(progress.good_steps, 'step')}{total}{last}" if progress.good_steps else "Running"
    )


def progress_figures(progress: Progress) -> list[str]:
    if progress.phase not in ("run", "snapshot"):
        return []
    rate, age = progress.rate, progress.snapshot_age
    figures = [duration_text(progress.seconds)]
    if rate:
        figures.append(f"{rate:,.{0 if rate >= 100 else 1 if rate >= 1 else 3}f} steps/s")
    figures.append(f"RAM {size_text(progress.memory)}")
    if progress.device_memory:
        figures.append(f"GPU {size_text(progress.device_memory)}")
    if progress.phase == "snapshot":
        figures.append("taking a snapshot")
    elif age is not None:
        figures.append(f"snapshot {duration_text(age)} ago")
    if progress.failed_snapshots:
        figures.append(f"{counted(progress.failed_snapshots, 'snapshot')} failed")
    return figures
