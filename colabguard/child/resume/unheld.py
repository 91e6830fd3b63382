"""Child process: find what a loop uses and a snapshot cannot hold, although it changes from step to step."""

from __future__ import annotations

import io
from collections.abc import Iterator

from colabguard.child.program.reach import Named, reach
from colabguard.child.resume.support import resume_support
from colabguard.transfer.adapters.registry import is_left_out_of_snapshots
from colabguard.transfer.namespace import Namespace


def first_unheld(used: list[Named], namespace: Namespace) -> str | None:
    """The path of such an iterator or model. Going on with a new one, or with this one, would be wrong."""
    for path, obj in reach(used):
        has_position = issubclass(type(obj), Iterator) and not issubclass(type(obj), io.IOBase)
        changes = has_position or any(support.is_trained(obj) for support in resume_support())
        if changes and is_left_out_of_snapshots(namespace, obj):
            return path
    return None
