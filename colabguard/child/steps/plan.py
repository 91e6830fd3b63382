"""Child process: how many steps the user's loops are going to make, where their lengths tell."""

from __future__ import annotations

import math
from typing import Any

from colabguard.child.resume.support import resume_support
from colabguard.child.steps.observers import Loop


def planned_steps(loops: list[Loop], steps: int, *, is_in_pass: bool) -> int:
    """0 unless every length is known, and each step so far has taken the same number of passes."""
    lengths, passes = list(map(_length_of, loops)), 0
    if not (loops and all(lengths)):
        return 0
    for loop, length in zip(loops, lengths, strict=True):
        passes = passes * length + loop.done
    passes_per_step, rest = divmod(passes + is_in_pass, steps)
    if rest or not passes_per_step or lengths[-1] % passes_per_step:
        return 0
    return min(math.prod(lengths) // passes_per_step, 2**62)


def _length_of(loop: Loop) -> int:
    """The shortest of its sources, as in `zip`. 0 if that is not known."""
    known = [length for source in loop.sources if (length := _length(source))]
    zipped = max((len(source.__reduce__()[1]) for source in loop.sources if type(source) is zip), default=1)
    return 0 if loop.site.is_sliced or len(known) < max(zipped, 1) else min(known)


def _length(source: Any) -> int | None:
    if type(source) is range:
        return len(source[: 2**62])
    if type(source) in (list, tuple, dict, set):
        return len(source)
    return next(filter(None, (support.length(source) for support in resume_support())), None)
