"""Child process: the object behind `__guard__`, which the instrumented loops call."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from colabguard.child.instrument import LoopSite
from colabguard.child.steps import Steps
from colabguard.model.errors import GuardError
from colabguard.transfer import ambient

_STATES = {  # type's name -> how to read and set the state of a generator of the user's own
    "Generator": ("get_state", "set_state"),
    "RandomState": ("get_state", "set_state"),
    "Random": ("getstate", "setstate"),
}


class Randomness:
    """The state of every generator that a loop's iterable is likely to draw from."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.shared = ambient.capture(ambient.GENERATORS)
        values = list(namespace.values())
        loaders = _loaders(values)
        for loader in loaders:
            owners = loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)
            values += [getattr(owner, "generator", None) for owner in owners]
        self.own = [(value, _get_state(value)) for value in values if _is_generator(value)]
        self.unstarted = [loader for loader in loaders if loader._iterator is None]

    def restore(self, *, workers: bool = False) -> None:
        ambient.apply(self.shared, ambient.GENERATORS)
        for generator, state in self.own:
            if hasattr(generator, "bit_generator"):
                generator.bit_generator.state = state
            else:
                getattr(generator, _STATES[type(generator).__name__][1])(state)
        for loader in self.unstarted if workers else ():
            loader._iterator = None


def _loaders(values: list[Any]) -> list[Any]:
    module = sys.modules.get("torch.utils.data")
    return [value for value in values if module and issubclass(type(value), module.DataLoader)]


def _is_generator(value: object) -> bool:
    cls = type(value)
    return cls.__name__ in _STATES and cls.__module__.startswith(("torch", "numpy", "random"))


def _get_state(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return getattr(generator, _STATES[type(generator).__name__][0])()


@dataclass
class Entry:
    """What it takes to evaluate a loop's iterable again, and get the same items."""

    key: str
    header: str
    names: dict[str, Any] = field(default_factory=dict)
    randomness: Randomness | None = None
    range: range | None = None


@dataclass(slots=True, eq=False)
class Loop:
    site: LoopSite
    entry: Entry | None  # None: it cannot be re-entered
    done: int = 0
    watched: bool = False
    begun: bool = False


class Loops:
    def __init__(self, namespace: dict[str, Any], steps: Steps, line: Any, remember: bool) -> None:
        self.sites: list[LoopSite] = []
        self.seeking = False
        self.at_boundary: Callable[[], None] | None = None
        self.at_pass: Callable[[Loop, Any], None] | None = None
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
            entry = Entry(site.key, site.header, names, Randomness(self._namespace))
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
        return self._passes(loop, iter(iterable))

    def _passes(self, loop: Loop, iterator: Iterator[Any]) -> Iterator[Any]:
        line, header = self._line, loop.site.node.lineno
        with self._active(loop):
            if self.seeking:
                if sum(1 for _ in itertools.islice(iterator, loop.done)) < loop.done:
                    raise GuardError(
                        f"Cannot resume: this loop had made {loop.done} passes, and now has fewer."
                    )
                self._seek_on()
            for item in iterator:
                if self.at_pass:
                    self.at_pass(loop, item)
                yield item
                line[0] = header
                loop.done += 1
                if loop.watched:
                    self._boundary(loop)

    def repeating(self, number: int) -> contextlib.AbstractContextManager[None]:
        return self._active(self._entered[number])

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

    @contextlib.contextmanager
    def _active(self, loop: Loop) -> Iterator[None]:
        self._steps.loops.append(loop)
        self._steps.loop_began(loop)
        try:
            yield
        finally:
            self._steps.loops.remove(loop)

    def _seek_on(self) -> None:
        if not self._route:
            self.seeking = False
            self._arrive()

    def _boundary(self, loop: Loop) -> None:
        self._steps.pass_ended(loop)
        if self.at_boundary:
            self.at_boundary()
