"""Child process: the one call to Colab's front end that cannot be relayed."""

from __future__ import annotations

import sys
from typing import NoReturn

from colabguard.model.errors import GuardError


def _register_callback(*args: object, **kwargs: object) -> NoReturn:
    raise GuardError(
        "The browser cannot call back into a guarded cell. Call `output.register_callback` in a plain cell."
    )


def refuse_callbacks() -> None:
    for name in ("google.colab.output", "google.colab.output._js"):
        if hasattr(module := sys.modules.get(name), "register_callback"):
            vars(module)["register_callback"] = _register_callback
