"""The placeholder for an object that could not cross. It explains itself when used."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

from colabguard.model.errors import CannotCross

_EXPLANATIONS = {  # by where the object was left
    "child": "{} stayed behind in the guarded cell's process. It works in later %%guarded cells, "
    "until one crashes; to use it here, make it in a plain cell, or use `%guard all`.",
    "notebook": "{} cannot cross into a guarded cell. Make it inside the cell instead, or use `%guard all`.",
    "checkpoint": "{} could not be held in a checkpoint. `%guard rebuild` reruns the cells that made it.",
    "vault": "{} is never stored. Run the cell that loads it again.",
}
_GONE = "{} could not be kept. Make it again."


class Placeholder:
    """A stand-in for an object that could not cross, which raises CannotCross when it is used.

    Its own attributes are underscored, so that they shadow nothing of the object it stands for.
    """

    def __init__(self, what: str, token: str | None = None, left_in: str = "") -> None:
        self._what = what
        self._token = token
        self._left_in = left_in
        self._names: frozenset[str] = frozenset()  # globals that the object may use when it next runs
        if token:
            _alive.add(self)

    def __repr__(self) -> str:
        return f"<{_EXPLANATIONS.get(self._left_in, _GONE).format(self._what)}>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # IPython and pickle probe for these
            raise AttributeError(name)
        self._refuse()

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("_what", "_token", "_left_in", "_names"):
            self._refuse()
        object.__setattr__(self, name, value)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CannotCross(repr(self)[1:-1])

    __call__ = __iter__ = __next__ = __len__ = __contains__ = __getitem__ = __setitem__ = _refuse
    __enter__ = __exit__ = __aenter__ = __aexit__ = __await__ = __aiter__ = __anext__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = __float__ = __index__ = _refuse

    def __bool__(self) -> bool:
        return True


_alive: weakref.WeakSet[Placeholder] = weakref.WeakSet()


def live_placeholders() -> list[Placeholder]:
    """Return the placeholders that are alive and have a token."""
    return list(_alive)


def live_tokens() -> list[str]:
    """Return the tokens of the placeholders that are alive.

    The child may let go of whatever no placeholder stands for any more.
    """
    return [placeholder._token for placeholder in _alive if placeholder._token]


def kind_of(obj: object) -> str:
    name = type(obj).__name__
    return f"{'an' if name.lstrip('_')[:1].lower() in 'aeiou' else 'a'} {name}"
