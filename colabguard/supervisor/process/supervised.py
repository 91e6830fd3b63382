"""Notebook process: a command that runs under a keeper, with its output on pipes of our own."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from colabguard.model.units import MIB

_KEEPER = str(Path(__file__).with_name("keeper.py"))


def open_pipe() -> tuple[int, int]:
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    with contextlib.suppress(OSError, AttributeError):
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, MIB)
    return reader, writer


def read_pipe(fd: int) -> bytes:
    try:
        return os.read(fd, MIB)
    except (BlockingIOError, ConnectionError):
        return b""


class SupervisedProcess:
    """A process that is ended, with all that it started, when this is closed or the notebook dies."""

    def __init__(
        self, command: Sequence[str], environment: dict[str, str], scratch: Path,
        *, pass_fds: Sequence[int] = (), cwd: Path | None = None,
    ) -> None:  # fmt: skip
        self._control, theirs = socket.socketpair()
        self.stdout, out = open_pipe()
        self.stderr, err = open_pipe()
        self._said = b""
        self._keeper_gone = False
        self._pids: list[int] = []
        self._family: list[psutil.Process] = []
        arguments = [str(theirs.fileno()), str(os.getpid()), str(scratch), *command]
        try:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", _KEEPER, *arguments],
                stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment, cwd=cwd,
                pass_fds=[theirs.fileno(), *pass_fds], start_new_session=True,
            )  # fmt: skip
        except BaseException:
            self._close_ends()
            raise
        finally:
            theirs.close()
            os.close(out)
            os.close(err)

    @property
    def fds(self) -> list[int]:
        """The descriptors of which one becomes readable when there is output, or the process has died."""
        return [self._control.fileno(), self.stdout, self.stderr]

    def _listen(self, timeout: float = 0.0) -> list[int]:
        poller = select.poll()
        poller.register(self._control, select.POLLIN)
        while not self._keeper_gone and self._said.count(b"\n") < 2 and poller.poll(timeout * 1000):
            data = read_pipe(self._control.fileno())
            self._said += data
            self._keeper_gone = not data
        return list(map(int, self._said.split()))

    @property
    def pid(self) -> int | None:
        said = self._listen()
        return said[0] if said else None

    @property
    def returncode(self) -> int | None:
        said = self._listen()
        if len(said) == 2:
            return said[1]
        # The child asks Linux to kill it when its keeper dies.
        return (-signal.SIGKILL if said else 127) if self._keeper_gone else None

    def family(self) -> list[psutil.Process]:
        """Return the process and all that it started, orphans included."""
        if (pids := psutil.pids()) != self._pids:  # finding them reads a file for every process there is
            self._pids = pids
            self._family = []
            with contextlib.suppress(psutil.Error):
                self._family = psutil.Process(self._keeper.pid).children(recursive=True)
        return self._family

    def send_signal(self, number: int, *, group: bool = False) -> None:
        if (pid := self.pid) and self.returncode is None:
            with contextlib.suppress(OSError):
                (os.killpg if group else os.kill)(pid, number)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._control.send(b"k")
        self._listen(2.0)

    def close(self) -> None:
        self.kill()
        if self._keeper_gone and (pid := self.pid):
            with contextlib.suppress(OSError):  # its keeper could not end the rest of its group
                os.killpg(pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver; the keeper waits on
            self._keeper.wait(5)
        self._close_ends()

    def _close_ends(self) -> None:
        self._control.close()
        os.close(self.stdout)
        os.close(self.stderr)
