"""Child process: the object behind `__guard__`, which the instrumented loops call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from colabguard.child.drawing import Draws, Randomness
from colabguard.child.instrument import LoopSite
from colabguard.child.steps import Steps
from colabguard.model.errors import GuardError

_END = object()


@dataclass
class Entry:
    """What it takes to evaluate a loop's iterable again, and get the same items."""

    key: str
    header: str
    names: dict[str, Any] = field(default_factory=dict)
    randomness: Randomness | None = None
    range: range | None = None
    after_lead: Randomness | None = None  # the statements between a lead and its loop are skipped
    draws: Draws | None = None
    pins: dict[str, Any] | None = None


@dataclass(slots=True, eq=False)
class Loop:
    site: LoopSite
    entry: Entry | None  # None: it cannot be re-entered
    done: int = 0
    watched: bool = False
    begun: bool = False


@dataclass(slots=True)
class _Active:
    """A class: `contextmanager` sets an attribute of the cell's exception, which may be frozen."""

    steps: Steps
    loop: Loop

    def __enter__(self) -> None:
        self.steps.loops.append(self.loop)
        self.steps.loop_began(self.loop)

    def __exit__(self, *_: object) -> None:
        self.steps.loops.remove(self.loop)


class Loops:
    def __init__(self, namespace: dict[str, Any], steps: Steps, line: Any, remember: bool) -> None:
        self.sites: list[LoopSite] = []
        self.seeking = False
        self.at_boundary: Callable[[], None] | None = None
        self.at_pass: Callable[[Loop, Any], None] | None = None
        self.next_item: Callable[[LoopSite, Any], bool] | None = None  # called until it returns True
        self._namespace, self._steps, self._line, self._remember = namespace, steps, line, remember
        self._entered: dict[int, Loop] = {}
        self._route: list[tuple[Entry, int]] = []
        self._arrive: Callable[[], None] = lambda: None

    def position(self) -> list[tuple[Entry, int]] | None:
        route = [(loop.entry, loop.done) for loop in self._steps.loops if loop.entry]
        return route if route and len(route) == len(self._steps.loops) else None

    def seek(self, route: list[tuple[Entry, int]], arrive: Callable[[], None]) -> None:
        """Make the loops on the route skip the passes that they have done."""
        self._route, self._arrive, self.seeking = list(route), arrive, True

    def enter(self, number: int) -> None:
        site = self.sites[number]
        site.entries += 1
        entry: Entry | None = Entry(site.key, site.header)
        done = 0
        if self.seeking:
            entry, done = self._route.pop(0)
            self._namespace.update(entry.names)
            if entry.randomness:
                entry.randomness.restore(workers=True)
        elif not self._remember or (site.entries > 2 and not site.trains and not site.is_range):
            entry = None  # remembering costs tens of microseconds, too much for a loop inside a step
        elif site.header and not site.is_range:
            names = {name: self._namespace[name] for name in site.reads if name in self._namespace}
            entry = Entry(site.key, site.header, names, Randomness(self._namespace, names.values()))
            entry.draws = Draws() if Draws.are_needed(names.values()) else None
        self._entered[number] = Loop(site, entry, done)

    def iterate(self, number: int, iterable: Any) -> Iterator[Any]:
        loop = self._entered.pop(number)
        if entry := loop.entry:
            if self.seeking and entry.range is not None and entry.header == loop.site.header:
                iterable = entry.range
            elif type(iterable) is range:
                entry.range, entry.header = iterable, loop.site.header
            elif any(isinstance(value, Iterator) for value in entry.names.values()):
                loop.entry = None  # it was begun elsewhere
            if self.seeking and entry.after_lead:
                entry.after_lead.restore()
            elif loop.site.lead and not self.seeking:
                entry.after_lead = Randomness(self._namespace, entry.names.values())
        iterator = iter(iterable)
        if loop.entry and loop.entry.draws:
            iterator = loop.entry.draws.follow(iterator, loop.done)
        return self._passes(loop, iterator)

    def pin(self, number: int, expression: str, value: Any) -> Any:
        """A part of a loop's header, which may read progress: `range(len(history), 100)`."""
        if (entry := self._entered[number].entry) is None:
            return value
        entry.pins = entry.pins or {}
        if not self.seeking or expression not in entry.pins:
            entry.pins[expression] = value
        return entry.pins[expression]

    def _passes(self, loop: Loop, iterator: Iterator[Any]) -> Iterator[Any]:
        # No `for`: it would call `__iter__` a second time, and keep an item that the cell has deleted.
        line, header = self._line, loop.site.node.lineno
        with _Active(self._steps, loop):
            if self.seeking:
                if any(next(iterator, _END) is _END for _ in range(loop.done)):
                    raise GuardError(
                        f"Cannot resume: this loop had made {loop.done} passes, and now has fewer."
                    )
                self._seek_on()
            while (held := [next(iterator, _END)])[0] is not _END:
                if self.at_pass:
                    self.at_pass(loop, held[0])
                if self.next_item and self.next_item(loop.site, held[0]):
                    self.next_item = None
                yield held.pop()
                line[0] = header
                loop.done += 1
                if loop.watched:
                    self._boundary(loop)

    def repeating(self, number: int) -> _Active:
        return _Active(self._steps, self._entered[number])

    def again(self, number: int) -> bool:
        loop = self._entered[number]
        if loop.begun:
            self._line[0] = loop.site.node.lineno
            loop.done += 1
            if loop.watched:
                self._boundary(loop)
        elif self.seeking:
            self._seek_on()
        loop.begun = True
        if self.at_pass:
            self.at_pass(loop, None)
        return True

    def _seek_on(self) -> None:
        if not self._route:
            self.seeking = False
            self._arrive()

    def _boundary(self, loop: Loop) -> None:
        self._steps.pass_ended(loop)
        if self.at_boundary:
            self.at_boundary()
