"""Notebook process: find out what a checkpoint would lose, while the child that has the variables lives."""

from __future__ import annotations

import contextlib

from colabguard.model.commands import Checkpointing, LoadCheckpoint
from colabguard.model.errors import GuardError
from colabguard.model.events import Event, Handling, Loaded
from colabguard.model.units import listed
from colabguard.supervisor.listener import Listener
from colabguard.supervisor.process.pool import ChildPool, wait_until_idle


def lost_in_loading(
    children: ChildPool, blocking: bool | None, settings: Checkpointing, listener: Listener
) -> list[str]:
    """Load the newest checkpoint in a child of its own, and return what was missing there."""
    events: list[Event] = []
    with contextlib.closing(children.take_unused(blocking, is_resident=True)) as child:
        child.on_event = events.append
        child.send(LoadCheckpoint(settings, settings.folder))
        with contextlib.suppress(GuardError):  # it has died, which the events tell
            wait_until_idle(child, listener)
    if loaded := next((event for event in events if isinstance(event, Loaded)), None):
        parts = [f"a part of a variable ({failure.rstrip('.')})" for failure in loaded.failures]
        return [*(lost.what for lost in loaded.lost if not lost.is_missing), *parts]
    handled = next((event.names for event in reversed(events) if isinstance(event, Handling)), [])
    return [f"{listed([f'`{name}`' for name in handled]) or 'the variables'} (a process could not load that)"]
