"""Child process: a `with` around a resumed loop is entered again, on top of what the snapshot holds."""

from __future__ import annotations

import types

from colabguard.child.kernel.output import say
from colabguard.plugins.training import resume_support


def warn_unless_harmless(manager: object, text: str) -> None:
    """One that only sets a mode must be entered again. Any other may have done its work before."""
    generator = getattr(manager, "__dict__", {}).get("gen")  # of `contextlib.contextmanager`
    if isinstance(generator, types.GeneratorType) and generator.gi_frame:
        maker = f"{generator.gi_frame.f_globals.get('__name__')}.{generator.gi_code.co_name}"
    else:
        maker = f"{type(manager).__module__}.{type(manager).__name__}"
    if not any(support.may_enter_again(maker) for support in resume_support()):
        say(
            f"`with {text}` is entered again. If it changes or saves a variable or the random state, "
            "the result differs from that of an unbroken run."
        )
