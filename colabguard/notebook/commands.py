"""Notebook process: the commands of %guard, which the widget's buttons call too."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colabguard.diagnosis.verdict import diagnose
from colabguard.model.errors import GuardError
from colabguard.model.evidence import Progress
from colabguard.model.report import Report
from colabguard.model.units import counted, size_text
from colabguard.notebook.config import ColabGuard
from colabguard.notebook.view import View, style_for
from colabguard.render import rows
from colabguard.render.text import progress_text, with_text
from colabguard.rundir.runs import Run
from colabguard.supervisor import recovery, replay, repro
from colabguard.supervisor.collect import collect_lost
from colabguard.supervisor.guard import Failure, Guard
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
    def __init__(self, shell: Any, config: ColabGuard, guard: Guard) -> None:
        self._shell, self._config, self._guard = shell, config, guard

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

        actions: dict[str, Action] = {}
        if report.snapshot:
            actions["Restore"] = lambda say: self._restore(run)
        if rows.can_replay(report) and self._guard.failure and self._guard.failure.run == run:
            actions["Why"] = why
            actions["Repro"] = lambda say: repro.export(
                self._guard, self._failure(run), None, None, replaying(say)
            )
        view.offer(report, actions)

    def report(self, name: str | None) -> None:
        run = self._run(name)
        self.show(self._read(run), self.view(), run)

    def runs(self) -> None:
        runs = self._guard.runs.all()
        if not runs:
            print(f"There are no runs in {self._guard.runs.folder}.")
        for run in reversed(runs[:_LISTED]):
            try:
                report = None if not run.has_ended and run.belongs_to_another() else self._read(run)
                kind, steps = (
                    (report.kind, counted(report.good_steps, "good step")) if report else ("running", "")
                )
                snapshot = "".join(
                    f", snapshot of step {taken.info.step.count}" for taken in run.snapshots()[:1]
                )
                print(f"{run.name}  {f'Cell [{run.info.cell}]':<11} {kind:<12} {steps}{snapshot}".rstrip())
            except GuardError as error:
                print(error)
        if len(runs) > _LISTED:
            print(f"{counted(len(runs) - _LISTED, 'older run')} in {self._guard.runs.folder}")

    def restore(self, name: str | None) -> None:
        print(self._restore(self._run(name, failed=True)))

    def why(self) -> None:
        failure, view = self._failure(), self.view(replay=True)
        try:
            report = self.explain(failure, ProgressOnly(view.progress))
        except BaseException:
            view.dismiss()
            raise
        self.show(report, view, failure.run)

    def explain(self, failure: Failure, listener: Listener) -> Report:
        failure.report = self._guard.file(failure.run, replay.why(self._guard, failure, listener))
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
        state = (
            "dead; the next guarded cell replaces it"
            if child.has_died
            else "ready"
            if child.is_idle
            else "warming up"
        )
        pid, versions = child.process.pid or 0, dict(child.versions)
        lines = {
            "Child": f"pid {pid}, {state}, {size_text(memory_of(pid))}, {counted(child.cells, 'cell')} run",
            "Launches": f"CUDA_LAUNCH_BLOCKING={int(child.blocking)}",
            "Recorder": versions.pop("recorder", "none, as torch is not installed" if versions else ""),
            "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
            "Runs": str(self._guard.runs.folder),
            "Limits": self._guard.limits.shortfall(),
        }
        print("\n".join(f"{label:<10}{text}" for label, text in lines.items() if text))

    def reset(self) -> None:
        self._guard.children.discard()
        self._guard.children.get(self._config.blocking)
        print("The child was replaced. Your variables are untouched.")

    def _run(self, name: str | None, *, failed: bool = False) -> Run:
        if name:
            return self._guard.runs.named(name)
        runs = recovery.own_runs(self._guard.runs, self._guard.notebook)
        if self._guard.last and self._guard.last not in runs:  # the folder was not writable, or has changed
            runs.insert(0, self._guard.last)
        if not runs:
            raise GuardError(f"There are no runs in {self._guard.runs.folder} yet.")
        # A healthy cell in between does not hide the failure whose work is wanted back.
        wanted = (run for run in runs if run.snapshots() or not run.has_ended or run.report().kind != "ok")
        return next(wanted, runs[0]) if failed else runs[0]

    def _read(self, run: Run) -> Report:
        if run.has_ended:
            return with_text(run.report())
        if run.belongs_to_another():
            raise GuardError(f"Run {run.name} is still running in another notebook.")
        return with_text(diagnose(collect_lost(run)))

    def _restore(self, run: Run) -> str:
        run = recovery.with_snapshots(self._guard.runs, run)
        snapshot, notes = recovery.restore(self._guard.site, run, self._guard.undo)
        step, names = snapshot.info.step, snapshot.info.names
        listed = ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
        detail = f" ({step})" if str(step) else ""
        return "\n".join(
            [f"Restored the snapshot of step {step.count}{detail} into {listed or 'no variable'}.", *notes]
        )

    def _failure(self, run: Run | None = None) -> Failure:
        failure = self._guard.failure
        if failure is None:
            raise GuardError(
                "No guarded cell has failed since this kernel started, so there is nothing to replay."
            )
        if run and failure.run != run:
            raise GuardError("Only the latest failure can be replayed, and another has come since.")
        return failure
