"""Causes that show in the stack, the variables or the batch, rather than in a message."""

from __future__ import annotations

import dataclasses
import re

from colabguard.diagnosis.draft import Draft
from colabguard.diagnosis.rules import BY_CAUSE
from colabguard.model.evidence import Evidence
from colabguard.model.findings import Raised, Scene
from colabguard.model.report import COMPILED_BY_NUMBA, Frame, Op, innermost_own
from colabguard.model.units import counted, size_text

_RECURSIVE, _FEW = 60, 8  # frames, of so few different lines


def scene_of(evidence: Evidence, stack: list[Frame]) -> Scene:
    """Without variables that are of another line than the one that failed."""
    scene, raised = evidence.scene, evidence.raised
    shown = innermost_own(raised.in_worker.stack if raised and raised.in_worker else stack)
    is_of_it = shown and scene.line and (shown.file, shown.line) == (scene.line.file, scene.line.line)
    return (
        scene
        if is_of_it or (evidence.stall and not scene.is_early)
        else dataclasses.replace(scene, variables=[])
    )


def with_paths(running: list[Op], scene: Scene) -> list[Op]:
    """The stack and the ring list the same modules, unless a thread or a limit came between."""
    modules = [op for op in running if op.role == "module"]
    if [op.name for op in modules] != [name for name, _ in scene.modules]:
        return running
    paths = (path for _, path in scene.modules)
    return [dataclasses.replace(op, path=next(paths)) if op.role == "module" else op for op in running]


def explain_exception(draft: Draft, raised: Raised, scene: Scene, good_steps: int) -> None:
    """After the rules on messages, whose cause it may make more exact."""
    real = raised.in_worker or raised
    if real.cause:
        draft.follows(BY_CAUSE[real.cause])
    elif draft.cause == "backward-twice" and good_steps:
        draft.follows(BY_CAUSE["graph-from-earlier-step"])
    if draft.cause == "allocation-refused" and (
        asked := re.search(r"allocate (\d{1,18}) bytes", real.message)
    ):
        draft.explanation = (
            f"this line asks for {size_text(int(asked[1]))} at once, more than the machine has"
        )
    elif draft.cause:
        draft.explanation = real.culprit or draft.explanation
    elif real.name == "SystemExit" and any(frame.file.endswith("argparse.py") for frame in real.stack):
        if innermost_own(real.stack) and re.search(
            r"parse_args\(\s*\)", "".join(frame.source for frame in real.stack)
        ):
            draft.follows(BY_CAUSE["argparse-in-notebook"])
    elif real.name == "RecursionError":
        explain_recursion(draft, real.stack)
    elif scene.sample and _is_label_lookup(real, scene.sample.index):
        draft.follows(BY_CAUSE["index-is-a-label"])
    elif scene.sample and not _is_slip_in_the_code(real):
        draft.follows(BY_CAUSE["bad-sample"])
        draft.explanation = f"{scene.sample} could not be loaded"
    else:
        _blame_smaller_batch(draft, real, scene)


def _is_label_lookup(raised: Raised, index: int) -> bool:
    return str(raised) == f"KeyError: {index}" and any(
        frame.file.startswith("pandas/") for frame in raised.stack
    )


def _is_slip_in_the_code(raised: Raised) -> bool:
    """But `cv2.imread` gives None for a file that it cannot read."""
    return raised.name in ("NameError", "AttributeError", "ImportError") and "NoneType" not in raised.message


def _blame_smaller_batch(draft: Draft, raised: Raised, scene: Scene) -> None:
    """Only if both the message and the failing call show one of the two sizes."""
    numbers = set(map(int, re.findall(r"\d{1,9}", raised.message)))
    on_the_line = {size for variable in scene.variables for size in variable.shape or ()}
    in_the_ops = {size for op in raised.running for shape in op.shapes for size in shape}
    for batch in scene.batches:
        sizes = {batch.size, usual := batch.earlier_size or 0}
        if usual > batch.size and sizes & numbers and (sizes & on_the_line or batch.size in in_the_ops):
            draft.follows(BY_CAUSE["smaller-batch"])
            draft.explanation = (
                f"this batch has {counted(batch.size, 'sample')}, and those before it had {usual}"
            )


def explain_recursion(draft: Draft, stack: list[Frame]) -> None:
    innermost = stack[-_RECURSIVE:]
    if len(innermost) == _RECURSIVE and len(set(innermost)) <= _FEW:
        draft.follows(BY_CAUSE["stack-overflow"])
        function = (innermost_own(innermost) or innermost[-1]).function
        draft.explanation = f"a stack overflow: `{function}` calls itself too deeply"


def explain_crash(draft: Draft, stack: list[Frame], scene: Scene) -> None:
    if draft.signal == "SIGSEGV":
        explain_recursion(draft, stack)
    compiled = [variable for variable in scene.variables if variable.kind == COMPILED_BY_NUMBA]
    if compiled and draft.cause in (None, "heap-corruption"):
        draft.follows(BY_CAUSE["numba-out-of-bounds"])
