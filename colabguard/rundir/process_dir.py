"""The private folder of one watched process: its ring, its scoreboard, and the stacks that it leaves."""

from __future__ import annotations

import mmap
import signal
from pathlib import Path

from colabguard.rundir import ring, scoreboard
from colabguard.rundir.folders import CURRENT_RUN

# Both make a process write its stacks. The second then stops it until SIGCONT: a signal ends a wait
# in C such as sleep() or pause(), and the process would run on while it is being looked at.
DUMP_SIGNAL, FREEZE_SIGNAL = signal.SIGURG, signal.SIGTSTP
SURVEY_SIGNAL = getattr(signal, "SIGRTMIN", signal.SIGUSR2 - 5) + 5
RESIDENT_FLAG = "COLABGUARD_RESIDENT"  # set for a child whose variables will live in it


class ProcessDir:
    """The paths in the folder of a watched process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ring = path / "ring"
        self.board = path / "board"
        self.native_stack = path / "native"
        self.dumps = path / "dumps"

    def create(self) -> None:
        self.dumps.mkdir(parents=True, mode=0o700)
        # Written in full now: on a full disk, a store into a sparse mapping is a SIGBUS.
        self.ring.write_bytes(ring.MAGIC.ljust(ring.SIZE, b"\0"))
        self.board.write_bytes(scoreboard.MAGIC.ljust(scoreboard.SIZE, b"\0"))

    def dump(self, pid: int) -> Path:
        """Return where the process, or a Python process that it started, writes its stacks."""
        return self.dumps / str(pid)


class ChildDir(ProcessDir):
    """The folder of a child kernel, which also holds its sockets and a link to the run in hand."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.connection = path / "connection.json"
        self.current_run = path / CURRENT_RUN


def map_file(path: Path) -> mmap.mmap:
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def read_tail(path: Path, limit: int = 1 << 20) -> str:
    """The end of a text file that may be missing, damaged or huge."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - limit))
            return file.read(limit).decode(errors="replace")
    except OSError:
        return ""
