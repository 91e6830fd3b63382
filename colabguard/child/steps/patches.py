"""Child process: refuse to go on from a snapshot without the patches under which it was taken.

Unsloth replaces methods of a model's and a trainer's classes as it loads the model. A resumed cell skips
that line, and a new child lacks the patches, so it would quietly compute something else.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from colabguard.child.resume.reentry import refusal
from colabguard.child.resume.support import layers_of
from colabguard.child.steps.observers import StepObserver
from colabguard.model.position import Call
from colabguard.transfer.graph.class_code import first_undone, replaced_methods
from colabguard.transfer.pickling.components import own_dict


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
