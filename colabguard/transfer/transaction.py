"""Apply changes to the notebook's objects as a whole, or not at all."""

from __future__ import annotations

from colabguard.model.errors import NotApplied, describe
from colabguard.transfer import process_settings
from colabguard.transfer.changes import Changes
from colabguard.transfer.namespace import Namespace


class Transaction:
    """A block that takes back the changes applied through it, if it raises.

    With `partial`, an object that refuses its changes is passed over instead.
    """

    def __init__(self, namespace: Namespace, *, partial: bool) -> None:
        self._namespace, self._partial = namespace, partial
        self._variables, self._generators = (
            namespace.variables(),
            process_settings.capture(process_settings.GENERATORS),
        )
        self._inverses: list[Changes] = []

    def __enter__(self) -> Transaction:
        return self

    def apply(self, changes: Changes) -> None:
        try:
            self._inverses.append(changes.inverse(self._namespace))
        except Exception as error:
            if not self._partial:
                raise NotApplied(f"An object's present state cannot be saved ({describe(error)}).") from None
        if (failed := changes.apply(self._namespace)) and not self._partial:
            name, why = next(iter(failed.items()))
            raise NotApplied(f"{name} cannot be set to its state in the snapshot ({why}).")

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        damaged = self.take_back()
        if isinstance(error, NotApplied):
            but = f", except perhaps within {', '.join(dict.fromkeys(damaged))}" if damaged else ""
            error.args = (f"{error} Nothing was changed{but}.",)

    def take_back(self) -> list[str]:
        """Returns the names of the objects that could not be put back."""
        damaged = [name for inverse in reversed(self._inverses) for name in inverse.apply(self._namespace)]
        new = list(self._namespace.variables().keys() - self._variables.keys())
        Changes(self._variables, new, settings=self._generators).apply(self._namespace)
        return damaged
