"""Child process: check that a resumed run has the patches, batches and losses of the run that failed."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

from colabguard.child.resume.data_order import fingerprint
from colabguard.child.resume.reentry import refusal
from colabguard.child.steps.loops import Loops
from colabguard.code.loops import LoopSite
from colabguard.model.events import Event, Informed, Warned
from colabguard.model.position import Call
from colabguard.plugins.training import layers_of
from colabguard.rundir import snapshots
from colabguard.rundir.snapshots import Sequel
from colabguard.transfer.buffers.devices import devices_in_use
from colabguard.transfer.graph.class_code import first_undone, replaced_methods
from colabguard.transfer.pickling.components import own_dict
from colabguard.watch.framework import Training
from colabguard.watch.steps import StepCounter, StepObserver

_MOST = 3  # batches, and losses
_ON_A_GPU = {"rel_tol": 0.01, "abs_tol": 1e-4}  # whose sums have no fixed order
_OTHER_DATA = (
    "a batch after the snapshot is not the one that the earlier run drew, so items may be left out or "
    "repeated. Unless you changed the data, look for a split or a shuffle without a seed."
)


def _key(site: LoopSite | None, steps: StepCounter) -> str:
    """Of the item that has just been drawn."""
    return f"{site.key}@{steps.loops[-1].done}" if site else "library"


def _loss(steps: StepCounter) -> float | None:
    return steps.last.metrics.get("loss") if steps.last.count == steps.count else None


class SequelRecorder(StepObserver):
    """Adds to the latest snapshot the first batches and losses that follow it."""

    def __init__(self, steps: StepCounter, loops: Loops, training: Training) -> None:
        self._steps, self._loops, self._training = steps, loops, training
        self._snapshot: snapshots.Snapshot | None = None
        self._sequel, self._keys = Sequel(), set[str]()

    def follow(self, snapshot: snapshots.Snapshot) -> None:
        self._snapshot, self._sequel = snapshot, Sequel()
        self._keys = {loop.site.key for loop in self._steps.loops}
        self._loops.watch_items(self._note_item)

    def after_step(self) -> None:
        losses = self._sequel.losses
        if self._snapshot and len(losses) < _MOST and (loss := _loss(self._steps)) is not None:
            losses[str(self._steps.count)] = loss
            self._store()

    def _note_item(self, site: LoopSite | None, item: object) -> bool:
        if site is None or (site.header and not site.is_range and (site.trains or site.key in self._keys)):
            with self._training.unrecorded():
                self._sequel.batches.append([_key(site, self._steps), fingerprint(item)])
            self._store()
        return len(self._sequel.batches) >= _MOST

    def _store(self) -> None:
        assert self._snapshot is not None
        with contextlib.suppress(OSError):
            snapshots.amend(self._snapshot, sequel=dataclasses.asdict(self._sequel))


class AgreementCheck(StepObserver):
    """Compares a resumed run with the sequel of its snapshot, and says once whether they agree."""

    def __init__(
        self,
        info: snapshots.SnapshotInfo,
        steps: StepCounter,
        loops: Loops,
        training: Training,
        send: Callable[[Event], None],
    ) -> None:
        self._steps, self._loops, self._training, self._send = steps, loops, training, send
        self._start = info.step.count
        self._batches = info.sequel.batches + [list(item) for item in info.next_item.items()]
        self._losses = dict(info.sequel.losses)
        self._same_batches = self._same_losses = 0
        self._is_open = False

    def after_resuming(self) -> None:
        self._is_open = True
        self._loops.watch_items(self._compare_item)
        self._conclude_if_done()

    def after_step(self) -> None:
        count, now = self._steps.count, _loss(self._steps)
        if self._is_open and (then := self._losses.pop(str(count), None)) is not None:
            if now is not None and (
                now == then or (devices_in_use() and math.isclose(now, then, **_ON_A_GPU))
            ):
                self._same_losses += 1
                self._conclude_if_done()
            else:
                self._disagree(
                    f"the loss of step {count} is {now}, and was {then}. Unless you changed the training, "
                    "it uses something that the snapshot does not hold."
                )

    def _compare_item(self, site: LoopSite | None, item: object) -> bool:
        key = _key(site, self._steps)
        # Format 3 and those before it have only the loop, without the pass.
        if self._is_open and self._batches and self._batches[0][0] in (key, key.rpartition("@")[0]):
            with self._training.unrecorded():
                is_same = self._batches.pop(0)[1] == fingerprint(item)
            if is_same:
                self._same_batches += 1
                self._conclude_if_done()
            else:
                self._disagree(_OTHER_DATA)
        return not (self._is_open and self._batches)

    def _conclude_if_done(self) -> None:
        if not (self._batches or self._losses):
            self.conclude()

    def conclude(self) -> None:
        """With what has been compared so far. The cell may have ended before the rest."""
        if not self._is_open:
            return
        self._is_open = False
        counts = ((self._same_batches, "batch", "batches"), (self._same_losses, "loss", "losses"))
        same = " and ".join(f"{count} {one if count == 1 else many}" for count, one, many in counts if count)
        verdict = (
            f"It agrees with the failed run ({same} compared)."
            if same
            else "The failed run left nothing to compare it with."
        )
        self._send(Informed(f"Resumed after step {self._start}. {verdict}"))

    def _disagree(self, how: str) -> None:
        self._is_open = False
        self._send(Warned(f"The resumed run does not agree with the failed one: {how}"))


def patches_in_use(variables: dict[str, Any], calls: list[Call]) -> dict[str, str]:
    """Return the replaced methods of the models, and of the objects whose loops are running."""
    receivers = [call.receiver for call in calls]
    values = [*variables.values(), *(value for call in calls for value in call.variables.values())]
    values += [value for receiver in receivers for value in _attributes_of(receiver)]
    layers = [layer for value in values for layer in layers_of(value) or ()]
    return replaced_methods(map(type, [*receivers, *layers]))


def _attributes_of(obj: object) -> Iterable[Any]:
    return own_dict(obj).values() if type(obj).__dictoffset__ else ()


class PatchCheck(StepObserver):
    """Looks once the cell is back in its loop, since a library may patch only while that runs."""

    def __init__(self, patches: dict[str, str]) -> None:
        self._patches = patches

    def after_resuming(self) -> None:
        if undone := first_undone(self._patches):
            raise refusal(
                f"the failed run had a patched `{undone.method}` ({undone.there}), and this one has not. "
                "Under `%guard all`, first run the lines that patch it, such as those that load the model"
            )
