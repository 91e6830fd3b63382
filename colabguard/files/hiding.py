"""Keep a replay's changes to files from lasting. A script's trial uses this under any interpreter."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from colabguard.files import interposer
from colabguard.files.auditing import BYPASSING_LIBC, auditing, wrapped
from colabguard.model.process import this_process
from colabguard.rundir.journal import JOURNAL, Journal

_until_exit = contextlib.ExitStack()


def hide_all_changes(folder: str) -> None:
    """Send all later changes to files, by this process and its subprocesses, to an overlay in `folder`.

    Without the preloaded library they are real, and the notebook undoes them once the process has ended.
    """
    if library := interposer.loaded():
        overlay = Path(folder, "overlay")
        overlay.mkdir()
        library.begin(str(overlay), is_overlay=True)
        os.environ.update(interposer.overlaying(library.path, overlay))
        _until_exit.enter_context(wrapped(BYPASSING_LIBC, library.prepare))
    else:
        journal = os.path.join(folder, JOURNAL)
        os.mkdir(journal)
        _until_exit.enter_context(auditing(Journal(journal), all_threads=True))
    this_process.guards_files = True
