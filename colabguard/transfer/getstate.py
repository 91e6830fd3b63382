"""Objects of the user's own classes that define `__getstate__` or `__setstate__`.

Those methods are written for checkpoints and workers. They drop a lock, but just as often data or a
cache that the cell is about to use. So every attribute that can cross does so as it is, and the
class's own methods are left to deal with the rest.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from colabguard.transfer.code import is_local
from colabguard.transfer.facets import ATTRIBUTES, CLASS, SLOTS, own_dict, slot_names
from colabguard.transfer.handling import Handling
from colabguard.transfer.instances import State, is_blank, native_base, new, protocol_authors
from colabguard.transfer.site import Site
from colabguard.transfer.writer import crosses

if TYPE_CHECKING:
    from colabguard.transfer.baseline import Baseline
    from colabguard.transfer.writer import Writer

_REBUILDERS = ("__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")


def handling(cls: type) -> Handling | None:
    """None unless the class is of this kind."""
    is_users = any(name == "__main__" or is_local(sys.modules.get(name)) for name in protocol_authors(cls))
    rebuilds = any(name in vars(base) for base in cls.__mro__[:-1] for name in _REBUILDERS)
    if not is_users or rebuilds or native_base(cls) is not object:
        return None
    return Handling(_reduce, (CLASS, OWN_STATE), fragile=True)


def _attributes(obj: object) -> dict[str, Any]:
    found = dict(own_dict(obj)) if type(obj).__dictoffset__ else {}
    return found | SLOTS.content(obj) if slot_names(type(obj)) else found


def _set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    slots = slot_names(type(obj))
    SLOTS.apply(obj, attributes)
    if type(obj).__dictoffset__:
        ATTRIBUTES.apply(obj, {name: value for name, value in attributes.items() if name not in slots})


def _declared_state(obj: Any) -> Any:
    """What the class gives to pickle. None if it fails, as `del state["x"]` does in a copy that lacks `x`."""
    try:
        state = obj.__reduce_ex__(4)[2]
    except Exception:
        return None
    return dict(state) if type(state) is dict else state  # it may be the object's own `__dict__`


def _can_cross(value: object) -> bool:
    return crosses(Site({}), value)


class _Portable:
    """An object's attributes. They are pickled as a dict of those that can cross."""

    def __init__(self, obj: object, state: Any) -> None:
        self.attributes = _attributes(obj)
        passed_on = state if type(state) is dict else {}
        # What the class passes on as it is must cross in any case, so it needs no trial.
        self.doubtful = [
            name for name, held in self.attributes.items() if passed_on.get(name, self) is not held
        ]


def _reduce_portable(writer: Writer, portable: _Portable) -> Any:
    # A trial within a trial would never end for objects that hold each other.
    in_trial = writer.direction == "trial"
    left = [
        name for name in portable.doubtful if in_trial or not crosses(writer.site, portable.attributes[name])
    ]
    return (
        dict,
        (),
        None,
        None,
        ((name, held) for name, held in portable.attributes.items() if name not in left),
    )


def _remainder(state: Any, attributes: dict[str, Any]) -> list[Any]:
    """What a declared state holds beyond attributes and blanks, such as the contents of a connection."""
    held = set(map(id, attributes.values()))
    entries = state.values() if type(state) is dict else state if type(state) in (tuple, list) else [state]
    return [entry for entry in entries if id(entry) not in held and not is_blank(entry)]


class OwnState(State):
    """Content is the attributes that can cross, and the declared state if it has more to say."""

    def parts(self, obj: Any) -> tuple[Any, Any]:
        attributes = _attributes(obj)
        return _remainder(_declared_state(obj), attributes), attributes

    def content(self, obj: Any) -> Any:
        portable = _Portable(obj, state := _declared_state(obj))
        return portable, state if _remainder(state, portable.attributes) else None

    def difference(self, obj: Any, baseline: Baseline) -> Any:
        portable, state = self.content(obj)
        remainder_changed = baseline.before(obj, self)[:1] != self.views([obj], baseline)[0][:1]
        return portable, state if remainder_changed else None

    def backup(self, obj: Any) -> Any:
        return _attributes(obj), None

    def apply(self, obj: Any, content: Any) -> None:
        (attributes, state), before = content, _attributes(obj)
        # The other side has no lock or connection of this side's: at most a blank, or one of its own.
        own = {
            name: value
            for name, value in before.items()
            if value is not attributes.get(name) and is_blank(attributes.get(name)) and not _can_cross(value)
        }
        if own and state is not None and hasattr(type(obj), "__setstate__"):
            obj.__setstate__(state)
            own |= {
                name: made for name, made in _attributes(obj).items() if name in own and not is_blank(made)
            }
        after = attributes | own
        _set_attributes(
            obj, {name: after[name] for name in before if name in after} | after
        )  # in its own order

    def edges(self, obj: Any, view: Any) -> Sequence[Any]:
        return [(("attr", name), value) for name, value in _attributes(obj).items()]


def _reduce(writer: Writer, obj: Any) -> Any:
    state = _declared_state(obj)
    return new, (type(obj),), (_Portable(obj, state), state), None, None, fill_copy


def fill_copy(obj: Any, content: Any) -> None:
    """Let the class make what cannot cross, then give it all that can."""
    attributes, state = content
    if state is not None:
        OWN_STATE.set_state(obj, state)
    made = _attributes(obj)
    # A number that `__setstate__` made anew may be a handle, which is valid in one process only.
    handles = {
        name: value
        for name, value in made.items()
        if type(value) is int and value and type(state) is dict and is_blank(state.get(name))
    }
    _set_attributes(obj, attributes | {name: made[name] for name in made if name not in attributes} | handles)


OWN_STATE = OwnState()
HANDLINGS = {"colabguard.transfer.getstate._Portable": Handling(_reduce_portable)}
