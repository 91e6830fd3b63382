"""The pickler. It never fails on an object that cannot cross: it notes it and writes a placeholder."""

from __future__ import annotations

import io
import pickle
import types
import uuid
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any, Literal

from colabguard.transfer.absent import Absent, kind_of
from colabguard.transfer.buffers import Outbox
from colabguard.transfer.handling import Handlings
from colabguard.transfer.names import Uses
from colabguard.transfer.reader import load_absent, try_to_build, try_to_set
from colabguard.transfer.site import Site

if TYPE_CHECKING:
    from colabguard.transfer.baseline import Baseline

Direction = Literal["in", "back", "snapshot", "trial"]
# What a dump raises for a value that cannot be pickled at all.
DUMP_ERRORS = (RecursionError, pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError)


class Writer(pickle.Pickler):
    # Loads the site's three fixtures into the first slots of the memo: PERSID, MEMOIZE, ..., STOP.
    PREFACE = b"\x80\x05P0\n\x94P1\n\x94P2\n\x94."
    FIXTURES = 3

    def __init__(
        self,
        file: IO[bytes],
        site: Site,
        direction: Direction,
        *,
        baseline: Baseline | None = None,
        attach: Callable[[str], bool] = lambda name: False,
    ) -> None:
        super().__init__(file, protocol=5)
        file.write(self.PREFACE)
        self.memo = {id(obj): (index, obj) for index, obj in enumerate(site.fixtures())}
        self.site, self.direction, self.baseline, self._attach = site, direction, baseline, attach
        self.handlings = baseline.handlings if baseline else Handlings()
        self.outbox: Outbox = Outbox()
        self.blocked: dict[int, tuple[object, str | None]] = {}  # id -> the object and its token
        self.excused: set[int] = set()  # blocked, but no reason to refuse: their owner does without them
        self.attached: set[str] = set()
        self.uses: list[Uses] = []
        self.modules: list[types.ModuleType] = []
        self.classes: list[type] = []
        self.files: list[Any] = []
        self.notes: list[str] = []  # for the user
        self.scopes: dict[int, dict[str, Any]] = {}
        self.has_bytecode = False
        self.searched_for_sentinels = False

    def globals_for(self, uses: Uses) -> dict[str, Any]:
        """The globals that must travel with a function, less those that already do."""
        self.uses.append(uses)
        namespace = self.site.namespace
        wanted = (uses.read | uses.mentioned) - self.attached
        names = sorted(name for name in wanted if name in namespace and self._attach(name))
        self.attached.update(names)
        return {name: namespace[name] for name in names}

    def take_name_along(self, obj: Any) -> None:
        """For a class or function of the notebook: `torch.save` of an instance looks it up by name."""
        if obj.__module__ == "__main__":
            self.uses.append(Uses(mentioned={obj.__qualname__.partition(".")[0]}))

    def reducer_override(self, obj: Any) -> Any:
        handling = self.handlings[type(obj)]
        if handling.reduce is None:
            return NotImplemented
        try:
            reduced = handling.reduce(self, obj)
        except (RecursionError, MemoryError):
            raise
        except Exception:
            return load_absent, self.leave(obj)
        if handling.fragile and self.direction != "in" and isinstance(reduced, tuple):
            function, args, state, items, entries, setter, *_ = (*reduced, None, None, None, None)
            if state is not None and (setter or hasattr(type(obj), "__setstate__")):
                state, setter = (setter, state), try_to_set
            return try_to_build, (kind_of(obj), function, args), state, items, entries, setter
        return reduced

    def leave(self, obj: object) -> tuple[str, str | None, str]:
        """Leave an object behind. Returns the arguments of its placeholder."""
        fresh = uuid.uuid4().hex if self.direction == "back" else None
        _, token = self.blocked.setdefault(id(obj), (obj, fresh))
        return kind_of(obj), token, {"in": "notebook", "back": "child"}.get(self.direction, "")

    def numbered(self) -> list[Any]:
        """Everything that was written, each at its number."""
        memo = self.memo.copy()
        objects = [None] * len(memo)
        for number, obj in memo.values():
            objects[number] = obj
        return objects


def reduce_absent(writer: Writer, placeholder: Absent) -> Any:
    writer.uses.append(Uses(mentioned=set(placeholder._names)))
    token = placeholder._token if writer.direction != "snapshot" else None
    return load_absent, (placeholder._what, token, placeholder._left_in if token else "")


class _Nowhere(io.RawIOBase):
    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


def trial(site: Site, value: object) -> Writer | None:
    """Pickle a value to nowhere, to see what in it is blocked. None if it cannot be pickled at all."""
    writer = Writer(_Nowhere(), site, "trial")  # type: ignore[arg-type]
    try:
        writer.dump(value)
    except DUMP_ERRORS:
        return None
    return writer


def crosses(site: Site, value: object) -> bool:
    if type(value) in (str, int, float, bool, type(None)):
        return True
    writer = trial(site, value)
    return writer is not None and not writer.blocked
