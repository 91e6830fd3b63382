"""Child process: serve one request after another. Each begins and ends with an empty namespace."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import gc
import importlib.util
import os
import pickle
import platform
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import psutil

from colabguard.child import colab, frames, holders, last_words, output, raised
from colabguard.child.freshness import Freshness
from colabguard.child.instrument import BOUND
from colabguard.child.secrets import SecretSpotter
from colabguard.child.shell import Execution, Halt, Shell
from colabguard.child.watched import WatchedCell, board_meter
from colabguard.model.codec import decode
from colabguard.model.errors import CannotCross, GuardError, describe
from colabguard.model.request import Ending, Request
from colabguard.model.units import MIB
from colabguard.rundir import ring
from colabguard.rundir.board import INTERRUPTS, Board
from colabguard.rundir.channel import Sender
from colabguard.rundir.childdir import SURVEY_SIGNAL, ChildDir, map_file
from colabguard.transfer import ambient
from colabguard.transfer.adapters import device
from colabguard.transfer.names import assigned_attributes, imports_in, parse
from colabguard.transfer.receive import Received, import_quietly
from colabguard.transfer.send import Header
from colabguard.transfer.site import Site, bulk_work

if TYPE_CHECKING:
    from colabguard.child.torch_hooks import TorchHooks


class Runner:
    def __init__(self, kernel: Any, folder: ChildDir, sender: Sender) -> None:
        self._kernel, self._folder, self._sender = kernel, folder, sender
        self._shell, self._freshness = Shell(kernel, lambda: sender.event("traceback")), Freshness()
        self._empty = dict(kernel.shell.user_ns)
        # Not the shell's own list of hidden names, which lacks `_` until there is a result.
        self._site = Site(kernel.shell.user_ns, hidden=self._empty)
        self._ring, self._board = map_file(folder.ring), Board(map_file(folder.board))
        self._hooks: TorchHooks | None = None
        self._torch_problem = ""
        self._blocking: bool | None = None
        self._received: Received | None = None
        self._secrets = SecretSpotter(sender)
        vars(builtins)[BOUND] = self._look_for_secrets
        self._own_threads: set[threading.Thread] = set()
        self._pid = os.getpid()
        signal.signal(SURVEY_SIGNAL, self._survey)

    def warm(self, stream: Any, ident: Any, message: Any) -> None:
        signal.signal(signal.SIGINT, _ignore)
        self._sender.event("started")
        self._blocking = message["content"]["blocking"]
        self._torch_problem = self._torch_problem or message["content"]["torch_problem"]
        with output.muted():
            ambient.apply(pickle.loads(message["buffers"][0]), ambient.EARLY, whole=True)
            with bulk_work():  # collections would take a sixth of the time
                self._attach_to_torch()
                import_quietly(message["content"]["imports"])
        self._own_threads = set(threading.enumerate())
        gc.collect()
        gc.freeze()  # later collections skip all that the imports made
        self._sender.event("warm", self._versions())

    def _attach_to_torch(self) -> None:
        """If torch cannot be imported, a cell that needs it fails with the reason, and others run."""
        if self._hooks or self._torch_problem or not importlib.util.find_spec("torch"):
            return
        self._sender.event("importing torch", True)
        try:
            from colabguard.child.torch_hooks import TorchHooks

            self._hooks = TorchHooks(self._ring, self._folder.path)
            ambient.capture()  # imports our adapters now, rather than in the first cell
            # One thread that drives several GPUs, as in DataParallel, deadlocks if launches block.
            if self._blocking is None and device.count() > 1:
                os.environ["CUDA_LAUNCH_BLOCKING"] = "0"  # the driver has not started, and not read it yet
                self._sender.event("blocking", False)
        except BaseException as error:
            self._torch_problem = describe(error)
        self._sender.event("importing torch", False)

    def _versions(self) -> dict[str, str]:
        found = {"Python": platform.python_version()}
        if self._hooks:
            found |= {"torch": str(sys.modules["torch"].__version__), **device.versions()}
            found["recorder"] = self._hooks.limitation or "native"
        elif self._torch_problem:
            found["recorder"] = (
                f"Ops are not recorded, because loading torch failed ({self._torch_problem}). "
                "`%guard reset` tries again."
            )
        return found

    async def run(self, stream: Any, ident: Any, message: Any) -> None:
        signal.signal(signal.SIGINT, _ignore)
        try:
            await self._run(decode(Request, message["content"]), pickle.loads(message["buffers"][0]))
        except GuardError as error:
            if isinstance(error, CannotCross):
                self._sender.event("cannot cross")
            self._sender.event("refused", str(error))
        except BaseException as error:
            self._sender.event("fault", [describe(error), traceback.format_exc()[-4000:]])
        self._release()
        self._sender.event("done")
        self._freshness.note_imports()
        gc.collect()

    async def _run(self, request: Request, header: Header) -> None:
        sender, board = self._sender, self._board
        ambient.apply(header.ambient, ambient.EARLY, whole=True)
        # After a failed import, a package that has been installed since may be the repair.
        if self._freshness.is_stale(request.stamps, any_install=bool(self._torch_problem)):
            sender.event("stale")
            return
        self._clear_namespace()
        colab.collect_callbacks()
        self._secrets.start_cell()
        board.clear()
        ring.forget_history(self._ring)
        last_words.start_run(self._own_threads)
        sender.event("accepted")
        for token in self._site.kept.keys() - set(request.live_tokens):
            del self._site.kept[token]
        frames.register(request.sources, self._kernel.shell)
        with output.muted():
            self._attach_to_torch()
            import_quietly(request.imports)
            board.phase = "send"
            self._received = Received(self._site, Path(request.inputs), header, board_meter(board))
        self._received.refuse_other_code(modules_were_edited=bool(self._freshness.notes(request.stamps)))
        cell = WatchedCell(request, self._received, board, sender, self._hooks)
        for problem in self._received.problems:
            cell.warn(problem)
        replay = None
        if request.replay and self._hooks:
            from colabguard.child.replay.tracer import Tracer

            replay = Tracer(cell, request.replay)
        program = cell.prepare()
        threads = set(threading.enumerate())
        sender.event("running", self._versions())
        with cell.watching(), replay or contextlib.nullcontext():
            signal.signal(signal.SIGINT, self._interrupt)
            board.phase = "run"
            try:
                execution = await self._shell.execute(request.cell, program, request.allow_stdin)
            finally:
                signal.signal(signal.SIGINT, _ignore)
        if os.getpid() != self._pid:  # a bare os.fork() in the cell ran on to here
            os._exit(0)
        self._conclude(request, cell, execution, threads)

    def _conclude(
        self, request: Request, cell: WatchedCell, execution: Execution, threads: set[threading.Thread]
    ) -> None:
        assert self._received is not None
        error, sender = execution.error, self._sender
        if error is None:
            with contextlib.suppress(Halt):
                cell.steps.listeners.clear()
                cell.steps.close_group()
        device_error = device.failure()
        summary = None
        if error is not None:
            self._secrets.look_at_traceback(error)
        if error is not None and not isinstance(error, Halt):
            summary = raised.summarise(error, execution.traceback, self._ring, device_error is None)
        notes = self._freshness.notes(request.stamps)
        started = [thread.name for thread in set(threading.enumerate()) - threads if _runs_users_code(thread)]
        if started:
            notes.append(
                f"Thread {started[0]!r} still runs in the child; what it changes now does not come back."
            )
        sender.event("versions", self._versions())
        sender.event("notes", notes)
        sender.event("payloads", execution.payloads)
        sender.event("ending", dataclasses.asdict(Ending(summary, device_error)))
        if device_error:
            # Freeing a tensor of a dead context may abort. The notebook replaces this child.
            while True:
                signal.pause()
        if request.changes and not (cell.nonfinite and request.options.nan == "stop"):
            self._board.phase = "return"
            tree = parse(request.cell.program)
            imports = [name for name in imports_in(tree) if "." in name and name in sys.modules]
            extra = {"error": error, "results": execution.results or None, "imports": imports or None}
            size = self._write_changes(request, assigned_attributes(tree), extra)
            # Else the notebook can go ahead while this process tidies up.
            if size < 64 * MIB and not device.in_use():
                sender.event("changes")

    def _write_changes(self, request: Request, assignments: set[tuple[str, ...]], extra: Any) -> int:
        """To disk, or else to RAM: the results may have taken hours. Returns their size."""
        assert self._received is not None
        meter = board_meter(self._board)
        try:
            return self._received.write_changes(Path(str(request.changes)), assignments, extra, meter)
        except OSError as error:
            problem = describe(error)
        shutil.rmtree(str(request.changes), ignore_errors=True)
        if request.overflow and meter.total < psutil.virtual_memory().available // 2:
            with contextlib.suppress(OSError):
                (folder := Path(request.overflow)).mkdir(mode=0o700)
                size = self._received.write_changes(folder, assignments, extra, board_meter(self._board))
                self._sender.event("overflowed")
                return size
        raise GuardError(
            f"The cell ran, but its results could not be sent back ({problem}), and are lost. "
            "Your variables are as they were before it."
        )

    def _release(self) -> None:
        """An idle child holds no copies."""
        received, self._received = self._received, None
        self._shell.forget()
        if received:
            received.release()
        if not any(map(_runs_users_code, set(threading.enumerate()) - self._own_threads)):
            self._clear_namespace()
        if device.in_use():
            gc.collect()
            device.release()

    def _clear_namespace(self) -> None:
        namespace = self._site.namespace
        for name in [name for name in namespace if not self._site.is_own(name)]:
            del namespace[name]
        namespace.update(self._empty)

    def _look_for_secrets(self, *names: str) -> None:
        self._secrets.look_at((name, self._site.namespace.get(name)) for name in names)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            self._board.words[INTERRUPTS] += 1
        raise KeyboardInterrupt

    def _survey(self, number: int, frame: FrameType | None) -> None:
        """The supervisor is about to kill this process for its memory."""
        with contextlib.suppress(Exception):
            values = self._received.places.values() if self._received else ()
            sent = {id(value) for value in values if hasattr(type(value), "nbytes")}
            self._sender.event("holders", holders.survey(frame, sent))
        while True:
            signal.pause()


def _ignore(number: int, frame: FrameType | None) -> None:
    """Not SIG_IGN, which subprocesses would inherit."""


def _runs_users_code(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    return (
        thread is not threading.main_thread()
        and frame is not None
        and any(map(frames.is_users, frames.outward(frame)))
    )
