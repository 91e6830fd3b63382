"""Notebook process: the %%guarded and %guard magics, and their place in the shell."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from colabguard.model.errors import CellFailed, GuardError, describe
from colabguard.model.report import Report
from colabguard.notebook import cells, flags
from colabguard.notebook.clicks import Clicks
from colabguard.notebook.commands import Commands, ProgressOnly
from colabguard.notebook.config import ColabGuard
from colabguard.notebook.raising import raise_as_cell, stand_in
from colabguard.notebook.relay import Relay
from colabguard.notebook.view import View, is_colab
from colabguard.render.rows import can_replay
from colabguard.rundir.runs import Run, Runs
from colabguard.supervisor.guard import Guard, Outcome
from colabguard.transfer.site import Site


@magics_class
class GuardMagics(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._config = ColabGuard(parent=shell)
        site = Site(shell.user_ns, shell.user_ns_hidden)
        self._guard = Guard(site, Runs(self._config.runs_folder()), on_colab=is_colab(shell))
        clicks = Clicks(shell)
        self._commands = Commands(shell, self._config, self._guard, clicks)
        self._events = [
            ("pre_run_cell", clicks.cell_began),
            ("post_run_cell", clicks.cell_ended),
            ("post_run_cell", self._after_cell),
        ]
        self._blocking, self._history, self._pid = self._config.blocking, 0, os.getpid()
        self._relay: Relay | None = None

    def attach(self) -> None:
        shell = self.shell
        shell.register_magics(self)
        # Below other code, IPython takes `%%guarded` for a line magic of this name.
        shell.magics_manager.magics["line"]["%guarded"] = shell.find_cell_magic("guarded")
        shell.configurables.append(self._config)
        shell.input_transformers_cleanup.insert(0, cells.lift_magic)
        for event in self._events:
            shell.events.register(*event)
        atexit.register(self._close)
        self._after_cell()

    def detach(self) -> None:
        shell = self.shell
        for kind, name in (("line", "guard"), ("line", "%guarded"), ("cell", "guarded")):
            shell.magics_manager.magics[kind].pop(name, None)
        shell.configurables.remove(self._config)
        shell.input_transformers_cleanup.remove(cells.lift_magic)
        for event in self._events:
            shell.events.unregister(*event)
        atexit.unregister(self._close)
        self._close()

    def _close(self) -> None:
        if os.getpid() == self._pid:  # not in a fork of the notebook
            self._guard.close()

    def _after_cell(self, *_: object) -> None:
        relay, self._relay = self._relay, None
        if relay:
            relay.release()
        self._catch_up()
        self._guard.children.warm(self._blocking)

    def _catch_up(self) -> None:
        """The running cell is noted again later: it may import more."""
        history = self.shell.history_manager.input_hist_parsed
        for python in history[min(self._history, len(history) - 1) :]:
            self._guard.note_code(python)
            self._guard.note_cell(python, guarded=False)
        self._history = len(history) - 1
        self._guard.archive.runs = Runs(self._config.runs_folder())

    @cell_magic
    def guarded(self, line: str, cell: str | None = None) -> None:
        if cell is None:
            raise UsageError("%%guarded must be the first line of code in its cell.")
        shell, guard = self.shell, self._guard
        try:
            options = flags.options_from(line, self._config.options())
        except flags.HelpShown:
            print("\nThe cell was not run. Remove --help to run it.")
            return
        self._catch_up()
        guard.sources.update(shell.history_manager.input_hist_parsed)
        code, view = cells.prepare(shell, cell, guard.sources), self._commands.view()
        self._relay = relay = Relay(shell, view, code.number, options.nan == "warn", guard.secrets.given)
        kernel = getattr(shell, "kernel", None)
        parent = shell.parent_header.get("header", {}).get("msg_id") if kernel else None
        self._blocking = options.blocking
        try:
            outcome = guard.run(
                code, options, relay, allow_stdin=getattr(kernel, "_allow_stdin", True), parent_id=parent
            )
        except BaseException as error:
            view.dismiss()
            if isinstance(error, KeyboardInterrupt):
                raise_as_cell(
                    shell, error, ["KeyboardInterrupt: the cell had not begun, and nothing has changed."]
                )
            raise
        finally:
            relay.streams.finish()
        guard.note_code(code.program)
        if outcome.report.kind == "ok":
            guard.note_cell(code.program, guarded=True)
        self._conclude(outcome, view, options.why)

    def _conclude(self, outcome: Outcome, view: View, why: bool) -> None:
        shell, report, failure = self.shell, outcome.report, self._guard.failure
        for result in outcome.results:
            shell.displayhook.update_user_ns(result)
            shell.displayhook.fill_exec_result(result)
        for payload in outcome.payloads:
            shell.payload_manager.write_payload(payload)
        if why and failure and can_replay(report):
            view.dismiss()
            view = self._commands.view(replay=True)
            try:
                report = self._commands.explain(failure, ProgressOnly(view.progress))
            except (GuardError, KeyboardInterrupt) as error:
                print(f"colabguard: no replay. {str(error) or 'It was interrupted.'}", file=sys.stderr)
        self._show(report, view, outcome.run)
        if raised := outcome.raised:
            own = outcome.error if isinstance(outcome.error, BaseException) else stand_in(raised)
            raise_as_cell(shell, own, raised.traceback)
        if report.kind == "interrupted":
            raise_as_cell(shell, KeyboardInterrupt(), ["KeyboardInterrupt"])
        if report.kind != "ok":
            raise CellFailed(report.headline)
        if outcome.unheard_interrupt:  # Run All must still stop
            said = "KeyboardInterrupt: the cell had finished, and its results were kept."
            raise_as_cell(shell, KeyboardInterrupt(), [said])

    def _show(self, report: Report, view: View, run: Run) -> None:
        if report.kind == "ok" and view.was_shown:
            view.report(report)
        elif report.kind == "ok" or _is_ordinary(report):
            view.dismiss()
            for line in report.notes + (report.errors if report.kind == "ok" else []):
                if not (self._relay and line in self._relay.warnings):
                    print(f"colabguard: {line}", file=sys.stderr)
        else:
            self._commands.show(report, view, run)

    @line_magic
    def guard(self, line: str) -> None:
        try:
            command, arguments = flags.command_from(line)
        except flags.HelpShown:
            return
        self._catch_up()
        getattr(self._commands, command)(**arguments)

    # What `%%guarded?` and `%guard?` show.
    guarded.__doc__, guard.__doc__ = flags.GUARDED.format_help(), flags.GUARD.format_help()


def _is_ordinary(report: Report) -> bool:
    """An exception that has nothing to do with training reads best as a plain cell's would."""
    if not report.variables_kept or report.cause or report.running or report.replay or report.observations:
        return False
    return report.kind == "interrupted" or (report.kind == "exception" and not report.curves)


def load(shell: Any) -> None:
    try:
        GuardMagics(shell).attach()
    except OSError as error:
        raise GuardError(
            f"colabguard needs a temporary folder that it can write ({describe(error)})."
        ) from None


def unload(shell: Any) -> None:
    if magics := shell.magics_manager.registry.pop(GuardMagics.__name__, None):
        magics.detach()
