"""Notebook process: from the line of a magic to its settings."""

from __future__ import annotations

import argparse
import math
import shlex
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from IPython.core.error import UsageError

from colabguard.model.options import Cadence, Options
from colabguard.model.units import parse_size

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, **settings: Any) -> None:
        super().__init__(prog, add_help=False, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        usage = " ".join(self.format_usage().split())
        raise UsageError(f"{self.prog}: {message}.\n{usage}\n`{self.prog.split()[0]}?` explains these.")

    def parse(self, line: str) -> argparse.Namespace:
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            self.error(str(error).lower())
        return self.parse_args(words)


def seconds(text: object) -> float:
    try:
        value = float(str(text).removesuffix("s"))
    except ValueError:
        value = math.nan
    if not 0 < value < 1e9:
        raise ValueError(f"{text!r} is not a number of seconds above 0")
    return value


def size(text: object) -> int:
    return parse_size(str(text))


def cadence(text: object) -> Cadence:
    word = str(text)
    if word in ("auto", "off"):
        return Cadence(enabled=word == "auto")
    if word.isdecimal() and int(word):
        return Cadence(steps=int(word))
    if word.endswith("s"):
        return Cadence(seconds=seconds(word))
    raise ValueError(f"{text!r} is not a number of steps (100), of seconds (30s), or off")


def _argument(convert: Callable[[object], T]) -> Callable[[str], T]:
    def checked(text: str) -> T:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


GUARDED = Parser("%%guarded", argument_default=argparse.SUPPRESS)
GUARDED.add_argument("--timeout", type=_argument(seconds), metavar="S")
GUARDED.add_argument("--step-timeout", type=_argument(seconds), metavar="S")
GUARDED.add_argument("--max-memory", type=_argument(size), metavar="SIZE")
GUARDED.add_argument("--nan", choices=("stop", "warn", "off"))
GUARDED.add_argument("--snapshot-every", type=_argument(cadence), metavar="N|Ns|off", dest="snapshots")
GUARDED.add_argument("--resume", action="store_true")
GUARDED.add_argument("--why", action="store_true")
GUARDED.add_argument("--no-blocking", action="store_false", dest="blocking")

GUARD = Parser("%guard")
_commands = GUARD.add_subparsers(
    dest="command", required=True, metavar="report|runs|restore|why|repro|status|reset"
)
for _name in ("report", "runs", "restore", "why", "repro", "status", "reset"):
    _command = _commands.add_parser(_name, prog=f"%guard {_name}")
    if _name in ("report", "restore"):
        _command.add_argument("name", nargs="?", metavar="RUN")
    elif _name == "repro":
        _command.add_argument("folder", nargs="?", metavar="FOLDER")
        _command.add_argument("--python", metavar="PATH")


def options_from(line: str, defaults: Options) -> Options:
    return Options(**vars(defaults) | vars(GUARDED.parse(line)))
