"""Read the stacks that faulthandler and our signal handler wrote, however cut short."""

from __future__ import annotations

import re
import typing
from dataclasses import dataclass, field

from colabguard.model.evidence import Role, Thread
from colabguard.model.report import Batch, Frame

_THREAD = re.compile(r"(Current thread|Thread) 0x([0-9a-f]{1,16})\b")
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)')
_NAME = re.compile(r"#thread (\d{1,20}) (.*)")
_LABEL = re.compile(f"#label ({'|'.join(typing.get_args(Role))}) (.*)")
_LOADING = re.compile(r"#loading (\d{1,9}) (-?\d{1,18}(?: -?\d{1,18})*|)")
_SAMPLE = re.compile(r"#sample (-?\d{1,18})")
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_NATIVE = re.compile(r"([^(]*)\(([^+)]*)[^)]*\) ?\[(0x[0-9a-f]+)\]")
_FATAL = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Aborted": "SIGABRT",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
MAIN, OUR_THREAD = "the main thread", "(ours)"
NATIVE_HANDLER = "native_stack"  # our library that writes the native stack, in which it shows itself
_LONGEST_LINE = 2000


@dataclass
class Dump:
    """The last complete or partial dump in a file, and what the process said of itself."""

    threads: list[Thread] = field(default_factory=list)
    fatal: str | None = None
    role: Role = "other"
    label: str = "subprocess"
    batch: Batch | None = None  # that a loader's worker was loading
    sample: int | None = None


def parse_dump(text: str) -> Dump:
    dump, names, seen = Dump(), {}, set[int]()
    frames: list[Frame] = []
    for line in text.split("\n"):
        line = line[:_LONGEST_LINE]
        if labelled := _LABEL.fullmatch(line):
            dump.role, dump.label = typing.cast(Role, labelled[1]), labelled[2]
        elif loading := _LOADING.fullmatch(line):
            indices, dump.sample = [*map(int, loading[2].split())], None
            dump.batch = Batch("the data set", indices, int(loading[1])) if indices else None
        elif sample := _SAMPLE.fullmatch(line):
            dump.sample = int(sample[1])
        elif named := _NAME.fullmatch(line):
            names[int(named[1])] = named[2]
        elif line.startswith("Fatal Python error: "):
            dump.fatal = next((name for words, name in _FATAL.items() if words in line), dump.fatal)
            dump.threads, seen = [], set()
        elif header := _THREAD.match(line):
            ident, frames = int(header[2], 16), []
            if ident in seen:
                dump.threads, seen = [], set()
            seen.add(ident)
            name = names.get(ident, f"thread {ident:#x}")
            if name != OUR_THREAD:
                dump.threads.append(Thread(name, frames, name == MAIN, header[1] != "Thread"))
        elif (found := _FRAME.fullmatch(line)) and len(frames) < 200:
            number = 0 if found[2] == "???" else int(found[2])
            frames.insert(0, Frame(_unescape(found[1]), number, _unescape(found[3])))
    return dump


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)), text).encode(errors="replace").decode()


def parse_native(text: str) -> tuple[int | None, list[tuple[str, str]]]:
    """The id of the thread that failed, and its (library, symbol) frames, innermost first."""
    head, *lines = text.split("\n")
    thread = int(head) if head.isascii() and head.isdigit() and len(head) < 12 else None
    found = [match for line in lines[:200] if (match := _NATIVE.match(line[:_LONGEST_LINE]))]
    frames = [(match[1].rpartition("/")[2], match[2]) for match in found]
    return thread, [(library, symbol) for library, symbol in frames if not library.startswith(NATIVE_HANDLER)]
