"""Notebook process: run one cell in the child, and end with its changes applied or none of them."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from colabguard.diagnosis.verdict import diagnose
from colabguard.model.errors import CannotCross, GuardError, describe
from colabguard.model.evidence import Evidence
from colabguard.model.options import Options
from colabguard.model.report import Report
from colabguard.model.request import TIMED, Cell, Raised, Request
from colabguard.rundir.homes import overflow_folder
from colabguard.rundir.runs import Run, Runs
from colabguard.rundir.snapshots import Snapshot
from colabguard.supervisor import choosing, recovery
from colabguard.supervisor.archive import Archive
from colabguard.supervisor.child import Child
from colabguard.supervisor.children import Children
from colabguard.supervisor.collect import add_snapshot, collect
from colabguard.supervisor.failure import Failure
from colabguard.supervisor.identity import NotebookIdentity
from colabguard.supervisor.interrupts import Interrupts
from colabguard.supervisor.limits import Limits
from colabguard.supervisor.scratch import Scratch
from colabguard.supervisor.secrets import Secrets
from colabguard.supervisor.slow_disks import unless_stalled
from colabguard.supervisor.sources import Sources
from colabguard.supervisor.transit import in_transit
from colabguard.supervisor.watch import Listener, Watch
from colabguard.transfer.absent import live_tokens
from colabguard.transfer.adapters.device import NO_GPU
from colabguard.transfer.adapters.files import seek_to_end
from colabguard.transfer.changes import Changes, read_changes
from colabguard.transfer.code import is_local
from colabguard.transfer.names import assigned_attributes, imports_in, needs_of, parse, variables_used
from colabguard.transfer.send import Order, Sent, send
from colabguard.transfer.site import Site
from colabguard.transfer.snapshot import read_anchors
from colabguard.transfer.stamps import Stamps
from colabguard.transfer.store import Store

_MOST_UNDOS = 4


@dataclass
class Outcome:
    run: Run
    report: Report
    raised: Raised | None
    error: BaseException | None = None  # the cell's own, if it came back
    results: list[Any] = field(default_factory=list)
    payloads: list[Any] = field(default_factory=list)
    unheard_interrupt: bool = False  # it came when the cell's code had ended


class Guard:
    def __init__(self, site: Site, runs: Runs, *, on_colab: bool) -> None:
        self.site, self.secrets = site, Secrets(site)
        self.scratch, self.sources, self.limits = Scratch(), Sources(), Limits()
        self.children = Children(self.scratch)
        self.identity = NotebookIdentity(site, on_colab=on_colab)
        self.archive = Archive(runs, self.scratch.path / "runs", self.secrets, self.identity)
        self.failure: Failure | None = None
        self.undos: dict[Run | None, recovery.Undo] = {}
        self._store, self._stamps = Store(self.scratch.path / "store"), Stamps()
        self._assignments: set[tuple[str, ...]] = set()

    def note_code(self, python: str) -> None:
        """After any cell has run: the child must share the effects of its imports and assignments."""
        self.secrets.note_code(python)
        tree = parse(python)
        self._assignments |= assigned_attributes(tree)
        for name in imports_in(tree):
            if name in sys.modules and not is_local(sys.modules[name]):
                self.children.imports[name] = None
        if "import" in python or "reload" in python:
            self._stamps.update()
        # One that is out of date would keep what the user has deleted alive.
        latest = list(self.undos.items())[-_MOST_UNDOS:]
        self.undos = {run: undo for run, undo in latest if undo.is_current(self.site)}

    def note_cell(self, python: str, *, guarded: bool) -> None:
        """After a cell has run to its end, or may have. What a plain one makes anew is no result of a run."""
        with contextlib.suppress(RecursionError):  # `ast.unparse` gives up sooner than the compiler
            made = self.identity.note_cell(python)
            for name in () if guarded else made:
                self.archive.results.pop(name, None)

    def run(
        self, cell: Cell, options: Options, listener: Listener, *, allow_stdin: bool, parent_id: str | None
    ) -> Outcome:
        self.secrets.note_code(cell.program)
        archive, source = self.archive, self.secrets.hide(self.sources.editor_text(cell))
        uses = variables_used(cell.program, self.site.namespace)
        earlier = snapshot = None
        if options.resume is not None:
            earlier, snapshot = self._to_resume(options.resume, source, uses, listener)
        run, warning = archive.begin(cell.number, source, uses, earlier)
        notes = [warning] if warning else []
        if warning:
            listener.warning(warning)
        try:
            sent, request = self._send(cell, options, earlier, snapshot, listener)
            folder = str(run.snapshot_folder) if options.snapshots.enabled else None
            request = dataclasses.replace(request, snapshots=folder, allow_stdin=allow_stdin)
            header = cloudpickle.dumps(sent.header)
            watch = self._dispatch(request, sent, header, run, listener, parent_id)
            # A user who keeps pressing Stop must not lose the work that the first press saved.
            with (interrupts := Interrupts()).held():
                evidence = collect(watch, cell, self.sources)
                evidence.run, evidence.notes = run.name, notes + sent.notes + evidence.notes
                snapshots = self._snapshots_of(run, evidence)
                add_snapshot(evidence, snapshots or ([snapshot] if snapshot else []))
                extra = self._take_back(watch, evidence, sent, request, run, snapshots, listener)
                report = diagnose(evidence)
                if report.kind != "ok":
                    self.secrets.read_files()
                report = archive.file(run, report)
                if report.kind != "ok" or evidence.nonfinite:
                    self.failure = Failure(run, request, header, sent.stored, evidence, report)
                if not watch.has_finished:
                    self.children.discard()
                archive.end(run, options.disk_limit)
        except BaseException as error:
            archive.abandon(run, error)
            raise
        finally:
            self._tidy()
        late = bool(interrupts.count) or watch.interrupted_late
        results, payloads = extra.get("results") or [], watch.events.get("payloads", [])
        return Outcome(run, report, evidence.raised, extra.get("error"), results, payloads, late)

    def _to_resume(self, name: str, source: str, uses: set[str], listener: Listener) -> tuple[Run, Snapshot]:
        chosen = self.archive.named(name) if name else choosing.to_resume(self.archive, source, uses)
        run = recovery.with_snapshots(chosen)
        snapshot = recovery.resumable_snapshot(run)
        if introduction := self.archive.introduce(chosen):
            listener.text("stdout", f"{introduction}\n")
        return run, snapshot

    def _snapshots_of(self, run: Run, evidence: Evidence) -> list[Snapshot]:
        try:
            return unless_stalled(run.snapshots)
        except OSError as error:
            evidence.notes.append(
                f"The snapshots could not be listed ({describe(error)}). `%guard restore` looks again."
            )
            return []

    def _send(
        self,
        cell: Cell,
        options: Options,
        earlier: Run | None,
        snapshot: Snapshot | None,
        listener: Listener,
    ) -> tuple[Sent, Request]:
        needs, imports = needs_of(cell.python), imports_in(parse(cell.program))
        if cell.program != cell.python:
            inner = needs_of(cell.program)
            needs.required |= inner.required
            needs.optional |= inner.optional
        if snapshot:
            needs.optional |= {
                anchor.link[1] for anchor in read_anchors(snapshot.folder) if anchor.link[0] == "global"
            }
        undo = self.undos[earlier].changes if earlier in self.undos else None
        child = self.children.get(options.blocking)
        first_device_use = child.versions.get("GPU", NO_GPU) == NO_GPU
        order = Order(
            needs, imports, self._assignments, undo, self.limits.room().free, first_device_use, cell.python
        )
        try:
            folder, changes = self.scratch.folder("in"), self.scratch.folder("out")
            with in_transit(listener, "send") as meter:
                sent = send(self.site, order, folder, self._store, meter)
        except OSError as error:
            problem = f"The variables could not be written ({describe(error)})."
            raise CannotCross(f"{problem} The cell did not run.") from None
        return sent, Request(
            cell, options, str(folder), str(changes),
            overflow=overflow_folder(str(self.scratch.path)),
            resume=str(snapshot.folder) if snapshot else None,
            imports=[*self.children.imports, *(name for name in imports if name in sys.modules)],
            stamps=self._stamps.update(),
            live_tokens=live_tokens(),
        )  # fmt: skip

    def _dispatch(
        self, request: Request, sent: Sent, header: bytes, run: Run, listener: Listener, parent_id: str | None
    ) -> Watch:
        for last_try in (False, True):
            child = self.children.ready(request.options.blocking, listener)
            child.link(run.folder)
            try:
                watch = self.submit(child, request, header, listener, parent_id)
                watch.follow(meanwhile=sent.index)
            except BaseException:
                self.children.discard()
                raise
            child.link(None)
            never_began = "accepted" not in watch.events and not watch.stop
            if last_try or not never_began:
                break
            self.children.discard()  # its imports are out of date, or it died while idle
        if "refused" in watch.events:
            raise (CannotCross if "cannot cross" in watch.events else GuardError)(watch.events["refused"])
        if "fault" in watch.events:
            self.children.discard()
            raise _fault(watch)
        return watch

    def submit(
        self, child: Child, request: Request, header: bytes, listener: Listener, parent_id: str | None = None
    ) -> Watch:
        reused = request.cell.filename, TIMED  # these names may have another text by now
        known = child.sources.difference(reused)
        fresh = {name: source for name, source in self.sources.by_name.items() if name not in known}
        watch = Watch(child, request.options, listener, self.sources, self.limits)
        child.sources.update(fresh)
        child.cells += 1
        child.run(dataclasses.replace(request, sources=fresh), header, parent_id)
        return watch

    def _take_back(
        self,
        watch: Watch,
        evidence: Evidence,
        sent: Sent,
        request: Request,
        run: Run,
        snapshots: list[Snapshot],
        listener: Listener,
    ) -> dict[str, Any]:
        if not watch.has_finished or evidence.stopped_nonfinite:
            seek_to_end(sent.files)
            return {}
        folder = Path(str(request.overflow if "overflowed" in watch.events else request.changes))
        try:
            with in_transit(listener, "return") as meter:
                changes = read_changes(self.site, sent, folder, meter)
        except Exception as error:
            raise CannotCross(
                f"The cell ran, but its results could not be read here ({describe(error)}). "
                "Your variables are as they were before it."
            ) from None
        undo = self._inverse(changes, sent, snapshots) if evidence.raised and snapshots else None
        changes.apply(self.site)
        evidence.notes += changes.notes_on_code(modules_were_edited=self._stamps.any_edited())
        if undo:
            names = sent.names & self.site.namespace.keys() - changes.bound.keys()
            self.undos[run] = recovery.Undo(undo, {name: self.site.namespace[name] for name in names})
        evidence.variables_kept = True
        # Which variables lead to a patched object is not known, so all that the cell uses count.
        changed = {
            name
            for name in changes.bound
            if isinstance(name, str) and (evidence.good_steps or name in sent.names)
        }
        changed |= sent.names if changes.patches else set()
        self.archive.note_results(changed)
        evidence.notes += changes.notes
        extra: dict[str, Any] = changes.extra
        return extra

    def _inverse(self, changes: Changes, sent: Sent, snapshots: list[Snapshot]) -> Changes:
        covered = set.intersection(*(set(snapshot.info.memory) for snapshot in snapshots))
        return changes.inverse(self.site, {id(sent.object(number)) for number in covered})

    def _tidy(self) -> None:
        keep = self.failure.request.inputs if self.failure else None
        for path in (*self.scratch.path.glob("in-*"), *self.scratch.path.glob("out-*")):
            if str(path) != keep:
                shutil.rmtree(path, ignore_errors=True)
        shutil.rmtree(overflow_folder(str(self.scratch.path)), ignore_errors=True)
        self._store.prune(self._store.current() | (self.failure.stored if self.failure else set()))

    def close(self) -> None:
        self.children.discard()
        self.scratch.close()


def _fault(watch: Watch) -> GuardError:
    line, trace = watch.events["fault"]
    if "ending" in watch.events:
        what = "The cell ran, but its results could not be sent back"
    elif "running" in watch.events:
        what = "colabguard itself failed while the cell ran"
    else:
        what = "The cell did not run: the variables could not be rebuilt in the child"
    error = GuardError(f"{what} ({line}). Your variables are as they were before it.")
    error.__cause__ = RuntimeError(trace)  # for `%tb` and bug reports
    return error
