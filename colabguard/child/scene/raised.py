"""Child process: what to tell the notebook of the exception that ended a cell."""

from __future__ import annotations

import dataclasses
import itertools
from types import FrameType

from colabguard.child import frames
from colabguard.child.scene import batches
from colabguard.child.scene.describe import describe_scene, places_of
from colabguard.child.values import Culprit, first_answer
from colabguard.log import BestEffort
from colabguard.model.findings import Raised, Scene
from colabguard.model.report import BadSample, Op


def summarise(
    error: BaseException, traceback: list[str], running: list[Op], *, can_read_values: bool
) -> tuple[Raised, Scene]:
    """`can_read_values` is False once the GPU's context is dead."""
    chain, behind = list[str](), error.__cause__ or error.__context__
    while behind is not None and len(chain) < 5:
        chain.append(f"{type(behind).__name__}: {_text(behind)}")
        behind = behind.__cause__ or behind.__context__
    entries = list(frames.walk(error.__traceback__))
    if interrupt := _interrupt_behind(error):
        inner = list(frames.walk(interrupt.__traceback__))
        caught_in = {entry.tb_frame for entry in inner}
        entries = [*itertools.takewhile(lambda entry: entry.tb_frame not in caught_in, entries), *inner]
    stack = [frames.as_frame(entry.tb_frame, entry.tb_lineno) for entry in entries]
    ends = stack[:100] + stack[100:][-100:]  # of a runaway recursion
    cls, places, scene = type(error), places_of(interrupt or error), Scene()
    raised = Raised(cls.__name__, cls.__module__, _text(error), traceback, ends, running, chain)
    with BestEffort("describing the failing line"):
        *_, scene = describe_scene(places, on_devices=can_read_values)
        if worker := first_answer(lambda support: support.in_worker(error)):
            return dataclasses.replace(raised, in_worker=worker.raised), dataclasses.replace(
                worker.scene, batches=scene.batches
            )
        if can_read_values and (culprit := first_answer(lambda support: support.culprit(error))):
            raised = dataclasses.replace(raised, culprit=culprit.text, cause=culprit.cause)
            scene = dataclasses.replace(
                scene, sample=scene.sample or sample_behind(culprit, [frame for frame, _ in places])
            )
    return raised, scene


def sample_behind(culprit: Culprit, stack: list[FrameType]) -> BadSample | None:
    if culprit.value is not None:
        return batches.sample_holding(culprit.value, culprit.tensor, stack)
    return None if culprit.row is None else batches.sample_at(culprit.row, culprit.rows, stack)


def _text(error: BaseException) -> str:
    try:
        return str(error)[:20_000]
    except Exception:  # the user's own `__str__`
        return ""


def _interrupt_behind(error: BaseException) -> BaseException | None:
    """Where a loop answers Stop with `sys.exit`, the place of interest is the one that Stop found."""
    behind = error.__context__
    return behind if isinstance(error, SystemExit) and isinstance(behind, KeyboardInterrupt) else None
