"""The unpickler. Rebuilding functions reach it through `current_reader`."""

from __future__ import annotations

import contextvars
import io
import pickle
from collections.abc import Callable
from typing import IO, Any

from colabguard.model.errors import describe
from colabguard.model.units import as_sentence
from colabguard.secrets.vault import Values, unmask, unmask_bytes
from colabguard.transfer.buffers.mailboxes import Inbox
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.pickling.old_names import present_name
from colabguard.transfer.pickling.placeholder import Placeholder

_current: contextvars.ContextVar[Reader] = contextvars.ContextVar("reader")
_UNBOUND = object()


def current_reader() -> Reader:
    return _current.get()


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[int], Any]

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*present_name(module, name))

    def persistent_load(self, number: Any) -> Any:
        if isinstance(number, list):
            return _unmasked(number)
        return load_placeholder(*number) if isinstance(number, tuple) else self.resolve(int(number))


class Reader:
    """Reads the pickles that a `Writer` has written to one file."""

    def __init__(
        self, file: IO[bytes], namespace: Namespace, inbox: Inbox, resolve: Callable[[int], Any] | None = None
    ) -> None:
        self.namespace, self.inbox = namespace, inbox
        self.unwatched: set[int] = set()  # objects that were looked up here, not copied
        self.placeholders: list[Placeholder] = []
        self.failures: list[str] = []
        self.secrets: Values = namespace.secrets.vault.values
        self.lacks_a_secret = False
        self.keep_alive: list[object] = []
        self.bound: dict[str, Any] = {}  # names that loading has bound, with their earlier values
        self._unpickler = _Unpickler(file)
        self._unpickler.resolve = namespace.fixtures().__getitem__
        self._unpickler.load()  # see Writer.PREFACE
        if resolve:
            self._unpickler.resolve = resolve

    def read(self) -> Any:
        token = _current.set(self)
        try:
            return self._unpickler.load()
        finally:
            _current.reset(token)

    def finish(self) -> list[Any]:
        """Everything that was read, numbered as the writer's memo numbers it."""
        objects = list(self._unpickler.memo.copy().values())
        self.forget()
        return objects

    def forget(self) -> None:
        """Let go of all that was read."""
        self._unpickler = _Unpickler(io.BytesIO())

    def bind(self, scope: dict[str, Any], names: dict[str, Any]) -> None:
        if scope is self.namespace.globals:
            for name in names:
                self.bound.setdefault(name, scope.get(name, _UNBOUND))
        scope.update(names)

    def unbind(self) -> None:
        for name, value in self.bound.items():
            if value is _UNBOUND:
                self.namespace.globals.pop(name, None)
            else:
                self.namespace.globals[name] = value


def load_placeholder(what: str, token: str | None, left_in: str) -> Any:
    reader = current_reader()
    found = (
        reader.namespace.kept[token] if token in reader.namespace.kept else Placeholder(what, token, left_in)
    )
    reader.unwatched.add(id(found))
    if type(found) is Placeholder:
        reader.placeholders.append(found)
    return found


def _unmasked(pieces: list[Any]) -> Any:
    """A string or bytes that were stored without their secrets."""
    reader = current_reader()
    if isinstance(pieces[0], str):
        text = unmask(pieces[0], reader.secrets)
        reader.lacks_a_secret |= text is None
        return Placeholder("A secret", left_in="vault") if text is None else text
    data, is_whole = unmask_bytes(pieces[1:], reader.secrets)
    reader.lacks_a_secret |= not is_whole
    is_read_only = pieces[0]
    return data if is_read_only else bytearray(data)


def try_to_build(what: str, function: Any, args: tuple[Any, ...]) -> Any:
    """One object that cannot be rebuilt must not cost the cell's other results."""
    try:
        return function(*args)
    except Exception as error:
        current_reader().failures.append(f"{as_sentence(what)} could not be rebuilt ({describe(error)}).")
        return Placeholder(what)


def try_to_set(obj: Any, state: tuple[Any, Any]) -> None:
    setter, value = state
    try:
        if type(obj) is not Placeholder:
            (setter or type(obj).__setstate__)(obj, value)
    except Exception as error:
        name = type(obj).__name__
        current_reader().failures.append(f"The state of a {name} could not be set ({describe(error)}).")
