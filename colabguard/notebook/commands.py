"""Notebook process: the commands of %guard, which the widget's buttons call too."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colabguard.model.errors import GuardError
from colabguard.model.evidence import Progress
from colabguard.model.report import Report
from colabguard.model.units import counted, size_text
from colabguard.notebook.clicks import Clicks
from colabguard.notebook.config import ColabGuard
from colabguard.notebook.view import View, style_for
from colabguard.render import rows
from colabguard.render.text import progress_text
from colabguard.rundir.runs import Run
from colabguard.supervisor import choosing, recovery, replay, repro
from colabguard.supervisor.archive import notebook_of, read_report
from colabguard.supervisor.failure import Failure
from colabguard.supervisor.guard import Guard
from colabguard.supervisor.memory import memory_of
from colabguard.supervisor.watch import Listener

if TYPE_CHECKING:
    from colabguard.notebook.widget import Action

_LISTED = 30


class ProgressOnly(Listener):
    """A replay's output has been seen once already."""

    def __init__(self, show: Callable[[Progress], None]) -> None:
        self._show = show

    def progress(self, progress: Progress) -> None:
        self._show(progress)


class Commands:
    def __init__(self, shell: Any, config: ColabGuard, guard: Guard, clicks: Clicks) -> None:
        self._shell, self._config, self._guard, self._archive = shell, config, guard, guard.archive
        self._clicks = clicks

    def view(self, *, replay: bool = False) -> View:
        return View(self._shell, style_for(self._shell, str(self._config.view)), replay=replay)

    def show(self, report: Report, view: View, run: Run) -> None:
        view.report(report)
        if report.kind == "ok":
            return

        def replaying(say: Callable[[str], None]) -> Listener:
            say("Replaying the cell")
            return ProgressOnly(lambda progress: say(f"Replay: {progress_text(progress)}"))

        def why(say: Callable[[str], None]) -> str:
            view.report(found := self.explain(self._failure(run), replaying(say)))
            return "\n".join(found.replay)

        def restore(say: Callable[[str], None]) -> str:
            choosing.check_not_outdated(self._archive, run)
            return self._restore(run)

        actions: dict[str, Action] = {}
        if report.snapshot:
            actions["Restore"] = restore
        if rows.can_replay(report) and self._guard.failure and self._guard.failure.run == run:
            actions["Why"] = why
            actions["Repro"] = lambda say: repro.export(
                self._guard, self._failure(run), None, None, replaying(say)
            )
        view.offer(report, {name: self._unless_stale(action) for name, action in actions.items()})

    def _unless_stale(self, action: Action) -> Action:
        def checked(say: Callable[[str], None]) -> str:
            if self._clicks.was_made_while_busy():
                raise GuardError(
                    "Nothing was done, because a cell was running when you clicked. "
                    "If you still want this, click again when no cell runs."
                )
            return action(say)

        return checked

    def report(self, name: str | None) -> None:
        run = self._archive.named(name) if name else choosing.to_report(self._archive)
        report = read_report(run)
        if introduction := self._archive.introduce(run):
            print(introduction, flush=True)
        self.show(report, self.view(), run)

    def runs(self) -> None:
        runs, (own, _) = self._archive.all(), self._archive.own_runs()
        if not runs:
            print(f"There are no runs in {self._archive.runs.folder}.")
        for run in reversed(runs[:_LISTED]):
            try:
                print(_listing(run, is_own=run in own))
            except GuardError as error:
                print(error)
        if len(runs) > _LISTED:
            print(f"{counted(len(runs) - _LISTED, 'older run')} in {self._archive.runs.folder}")

    def restore(self, name: str | None, partial: bool) -> None:
        run = self._archive.named(name) if name else choosing.to_restore(self._archive)
        print(self._restore(run, partial=partial))

    def why(self) -> None:
        failure, view = self._failure(), self.view(replay=True)
        try:
            report = self.explain(failure, ProgressOnly(view.progress))
        except BaseException:
            view.dismiss()
            raise
        self.show(report, view, failure.run)

    def explain(self, failure: Failure, listener: Listener) -> Report:
        failure.report = self._archive.file(failure.run, replay.why(self._guard, failure, listener))
        return failure.report

    def repro(self, folder: str | None, python: str | None) -> None:
        failure, view = self._failure(), self.view(replay=True)
        try:
            target = Path(folder).expanduser() if folder else None
            said = repro.export(self._guard, failure, target, python, ProgressOnly(view.progress))
        finally:
            view.dismiss()
        print(said)

    def status(self) -> None:
        child = self._guard.children.current or self._guard.children.get(self._config.blocking)
        deadline = time.monotonic() + 1
        while not (child.process.pid or child.has_died) and time.monotonic() < deadline:
            list(child.read(0.05))
        list(child.read(0))
        state = "ready" if child.is_idle else "warming up"
        if child.has_died:
            state = "dead; the next guarded cell replaces it"
        pid, versions = child.process.pid or 0, dict(child.versions)
        lines = {
            "Child": f"pid {pid}, {state}, {size_text(memory_of(pid))}, {counted(child.cells, 'cell')} run",
            "Launches": f"CUDA_LAUNCH_BLOCKING={int(child.blocks_launches)}",
            "Recorder": versions.pop("recorder", "none, as torch is not installed" if versions else ""),
            "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
            "Runs": str(self._archive.runs.folder),
            "Limits": self._guard.limits.shortfall(),
        }
        print("\n".join(f"{label:<10}{text}" for label, text in lines.items() if text))

    def reset(self) -> None:
        self._guard.children.discard()
        self._guard.children.torch_problem = ""
        self._guard.children.get(self._config.blocking)
        print("The child was replaced. Your variables are untouched.")

    def _restore(self, run: Run, *, partial: bool = False) -> str:
        introduction, run = self._archive.introduce(run), recovery.with_snapshots(run)
        snapshot, notes = recovery.restore(self._guard.site, run, self._guard.undos.get(run), partial=partial)
        step, names = snapshot.info.step, snapshot.info.names
        listed = ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
        detail = f" ({step})" if str(step) else ""
        restored = f"Restored the snapshot of step {step.count}{detail} into {listed or 'no variable'}."
        return "\n".join(filter(None, [introduction, restored, *notes]))

    def _failure(self, run: Run | None = None) -> Failure:
        failure = self._guard.failure
        if failure is None:
            raise GuardError(
                "No guarded cell has failed since this kernel started, so there is nothing to replay."
            )
        if run and failure.run != run:
            raise GuardError("Only the latest failure can be replayed, and another has come since.")
        return failure


def _listing(run: Run, *, is_own: bool) -> str:
    if not run.has_ended and run.belongs_to_another():
        state = "running"
    else:
        report, snapshots = read_report(run), run.snapshots()
        snapshot = f", snapshot of step {snapshots[0].info.step.count}" if snapshots else ""
        state = f"{report.kind:<12} {counted(report.good_steps, 'good step')}{snapshot}"
    notebook = notebook_of(run) + (" (this one)" if is_own else "")
    return f"{run.name}  {f'Cell [{run.info.cell}]':<11} {state:<52}  {notebook}"
