"""Child process: the object behind `__guard__`, which the instrumented loops call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from colabguard.child.instrument import LoopSite
from colabguard.child.resume.data_order import (
    may_shuffle_between_steps,
    random_state,
    set_random_state,
    with_draw_states,
)
from colabguard.child.resume.resumption import Seek
from colabguard.child.steps.counter import StepCounter
from colabguard.child.steps.observers import Loop
from colabguard.model.errors import GuardError
from colabguard.model.position import DrawStates, LoopEntry, Route

ItemWatcher = Callable[[LoopSite, Any], bool]  # gets the loop and its item, which is None for a `while`
_END = object()


@dataclass(slots=True)
class _Active:
    """A class: `contextmanager` sets an attribute of the cell's exception, which may be frozen."""

    steps: StepCounter
    loop: Loop

    def __enter__(self) -> None:
        self.steps.loops.append(self.loop)
        self.steps.loop_began(self.loop)

    def __exit__(self, *_: object) -> None:
        self.steps.loops.remove(self.loop)


class Loops:
    """Runs the cell's instrumented loops: tells the counter of their passes, and can skip those done."""

    def __init__(
        self,
        sites: list[LoopSite],
        namespace: dict[str, Any],
        steps: StepCounter,
        line: Any,
        *,
        remember: bool,
    ) -> None:
        """`line` is the scoreboard's word for it. `remember` keeps what it takes to re-enter each loop."""
        self._sites, self._namespace, self._steps = sites, namespace, steps
        self._line, self._remember = line, remember
        self._entered: dict[int, Loop] = {}
        self._seek: Seek | None = None
        self._route: Route = []  # the part of it that is still ahead
        self.seeking = False
        self._item_watchers: list[ItemWatcher] = []

    def watch_items(self, watcher: ItemWatcher) -> None:
        """Call it as each pass begins, until it returns True."""
        if watcher not in self._item_watchers:
            self._item_watchers.append(watcher)

    def _show_item(self, site: LoopSite, item: object) -> None:
        self._item_watchers = [watcher for watcher in self._item_watchers if not watcher(site, item)]

    def position(self) -> Route | None:
        """None if the cell cannot be resumed here."""
        route = [(loop.entry, loop.done) for loop in self._steps.loops if loop.entry]
        return route if route and len(route) == len(self._steps.loops) else None

    def seek(self, seek: Seek) -> None:
        """Make the loops on the route skip the passes that they have done."""
        self._seek, self._route, self.seeking = seek, list(seek.route), True

    def enter(self, number: int) -> None:
        """Before a loop's header is evaluated."""
        site = self._sites[number]
        site.entries += 1
        entry: LoopEntry | None = LoopEntry(site.key, site.header)
        done = 0
        if self.seeking:
            entry, done = self._route.pop(0)
            self._namespace.update(entry.names)
            if entry.randomness:
                set_random_state(entry.randomness, workers=True)
        elif not self._remember or (site.entries > 2 and not site.trains and not site.is_range):
            entry = None  # remembering costs tens of microseconds, too much for a loop inside a step
        elif site.header and not site.is_range:
            names = {name: self._namespace[name] for name in site.reads if name in self._namespace}
            entry = LoopEntry(site.key, site.header, names, random_state(self._namespace, names.values()))
            entry.draws = DrawStates() if may_shuffle_between_steps(names.values()) else None
        self._entered[number] = Loop(site, entry, done)

    def iterate(self, number: int, iterable: Any) -> Iterator[Any]:
        """In the place of a `for` loop's iterable."""
        loop = self._entered.pop(number)
        if entry := loop.entry:
            if self.seeking and entry.range is not None and entry.header == loop.site.header:
                iterable = entry.range
            elif type(iterable) is range:
                entry.range, entry.header = iterable, loop.site.header
            elif any(isinstance(value, Iterator) for value in entry.names.values()):
                loop.entry = None  # it was begun elsewhere
            if self.seeking and entry.after_lead:
                set_random_state(entry.after_lead)
            elif loop.site.wrapping and not self.seeking:
                entry.after_lead = random_state(self._namespace, entry.names.values())
        iterator = iter(iterable)
        if loop.entry and loop.entry.draws:
            iterator = with_draw_states(iterator, loop.entry.draws, loop.done)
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
                if self._item_watchers:
                    self._show_item(loop.site, held[0])
                yield held.pop()
                line[0] = header
                loop.done += 1
                if loop.watched:
                    self._steps.pass_ended(loop)

    def repeating(self, number: int) -> _Active:
        """Around a `while` loop."""
        return _Active(self._steps, self._entered[number])

    def again(self, number: int) -> bool:
        """Before each test of a `while` loop's condition."""
        loop = self._entered[number]
        if loop.begun:
            self._line[0] = loop.site.node.lineno
            loop.done += 1
            if loop.watched:
                self._steps.pass_ended(loop)
        elif self.seeking:
            self._seek_on()
        loop.begun = True
        if self._item_watchers:
            self._show_item(loop.site, None)
        return True

    def _seek_on(self) -> None:
        if self._seek and not self._route:
            seek, self._seek, self.seeking = self._seek, None, False
            seek.arrive()
            if seek.check_item:
                self.watch_items(seek.check_item)
            self._steps.resumed()
