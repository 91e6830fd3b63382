"""Apply changes to the notebook's objects as a whole, or not at all."""

from __future__ import annotations

from colabguard.model.errors import GuardError, describe
from colabguard.transfer import ambient
from colabguard.transfer.changes import Changes
from colabguard.transfer.site import Site


class NotApplied(GuardError):
    """One object is missing, or refused its part of the changes."""


class Transaction:
    """A block that takes back the changes applied through it, if it raises.

    With `partial`, an object that refuses its changes is passed over instead.
    """

    def __init__(self, site: Site, *, partial: bool) -> None:
        self._site, self._partial = site, partial
        self._variables, self._generators = site.variables(), ambient.capture(ambient.GENERATORS)
        self._inverses: list[Changes] = []

    def __enter__(self) -> Transaction:
        return self

    def apply(self, changes: Changes) -> None:
        try:
            self._inverses.append(changes.inverse(self._site, skip=()))
        except Exception as error:
            if not self._partial:
                raise NotApplied(f"An object's present state cannot be saved ({describe(error)}).") from None
        if (failed := changes.apply(self._site)) and not self._partial:
            name, why = next(iter(failed.items()))
            raise NotApplied(f"{name} cannot be set to its state in the snapshot ({why}).")

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        damaged = [name for inverse in reversed(self._inverses) for name in inverse.apply(self._site)]
        new = list(self._site.variables().keys() - self._variables.keys())
        Changes(self._variables, new, settings=self._generators).apply(self._site)
        if isinstance(error, NotApplied):
            but = f", except perhaps within {', '.join(dict.fromkeys(damaged))}" if damaged else ""
            error.args = (f"{error} Nothing was changed{but}.",)
