"""What the live view says, for text and HTML to lay out each in its own way."""

from __future__ import annotations

from colabguard.model.evidence import Progress
from colabguard.model.units import counted, duration_text, size_text

SILENCE = "No news from the kernel. If it was restarted, this cell has ended: see `%guard report`."


def title(progress: Progress) -> str:
    return ("Replay. " if progress.replay else "") + _activity(progress)


def _activity(progress: Progress) -> str:
    if progress.awaits_input:
        return "Waiting for your input"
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


def figures(progress: Progress) -> list[str]:
    if progress.phase not in ("run", "snapshot"):
        return []
    rate, age = progress.rate, progress.snapshot_age
    parts = [duration_text(progress.seconds)]
    if rate:
        parts.append(f"{rate:,.{0 if rate >= 100 else 1 if rate >= 1 else 3}f} steps/s")
    if rate and progress.total_steps:
        parts.append(f"about {duration_text((progress.total_steps - progress.good_steps) / rate)} left")
    parts.append(f"RAM {size_text(progress.memory)}")
    if progress.device_memory:
        parts.append(f"GPU {size_text(progress.device_memory)}")
    if progress.phase == "snapshot":
        parts.append("taking a snapshot")
    elif age is not None:
        parts.append(f"snapshot {duration_text(age)} ago")
    if progress.failed_snapshots:
        parts.append(f"{counted(progress.failed_snapshots, 'snapshot')} failed")
    return parts
