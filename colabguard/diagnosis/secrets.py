"""Recognise secrets: by the name that they go under, or by the form that their issuer gives them."""

from __future__ import annotations

import functools
import itertools
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

_SHORTEST = 6
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

# How far a name can be trusted. Under it, this is taken for a secret:
_NOTHING, _RANDOM_TEXT, _ALL_BUT_A_WORD, _ANYTHING = range(4)

_SURE = re.compile(
    r"secret|\bpassw|password|passphrase|credential|(api|access|private) ?key|authorization|webhook"
)
_SURE_ENDINGS = {"pw", "pwd", "auth", "sig", "cookie", "bearer", "dsn"}
_CAPITAL_ENDINGS = {"key", "pass", "pat", "signature"}  # `KAGGLE_KEY`, but not `sort_key`
_HINT = re.compile(r"(token|key|auth|login|code)s?\b")
# In this trade most tokens belong to a tokenizer.
_OF_TEXT = {
    "pad", "padding", "eos", "bos", "unk", "unknown", "sep", "cls", "mask", "oov", "sos", "special",
    "start", "end", "stop", "next", "last", "first", "prev", "current", "image", "audio", "video", "new",
    "placeholder", "pred", "predicted", "target", "input", "output", "class", "blank", "eot", "word",
}  # fmt: skip
_NOT_THE_VALUE = {"name", "file", "path", "dir", "env", "var", "prompt", "length", "type"}  # `secret_name`

_ISSUED = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,200}|sk-[\w-]{20,300}|gh[pousr]_\w{20,200}|github_pat_\w{20,200}|AKIA[0-9A-Z]{16}"
    r"|AIza[\w-]{30,60}|xox[abp]-[\w-]{10,200}|wandb_v1_[\w-]{10,200})"
    r"|(?<=://)(?:[^\s/:@]{0,100}:[^\s/@]{1,200}|[\w.~%-]{12,200})(?=@)"
    r"|(?<=\b[Bb]earer )[\w.~+/=-]{10,2000}"
)
# Whatever the syntax, random text soon after one of these words is taken for a secret.
_ANNOUNCEMENT = re.compile(
    r"(?i)(?:token|key|secret|auth|login|pwd|credential)s?(?![a-z])|passw|curl .{0,200}?-u "
)
_ANNOUNCED_WITHIN = 120  # characters
_RUN_OF_TEXT = re.compile(r"[\w+-]{12,400}")
_NAME = r"(?<![\w-])(?P<lead>--)?(?P<name>[A-Za-z_][\w-]{0,60})"
_QUOTED = r"""[rbfu]{0,2}(?P<quote>"{3}|'{3}|\\?["'])(?P<value>(?:(?!(?P=quote))[^\n]){1,2000})(?P=quote)"""
_BARE = r"""(?P<value>[^\s"'&,;()\[\]{}<>\\]{1,2000})(?![^\s"'&,;)}>\\\]])"""
_GAP = r"[ \t]{0,60}"
# Each is a lookahead, so that a match cannot swallow the start of the next.
_PAIRS = [
    re.compile(f"(?={pattern})")
    for pattern in (
        # key = "v", key: str = "v", "key": "v", env["KEY"] = "v"
        rf"""{_NAME}\\?["']?\]?{_GAP}(?::{_GAP}[\w.\[\]| ]{{1,40}}=|=|:){_GAP}{_QUOTED}""",
        # setdefault("KEY", "v"), --key "v"
        rf"""(?:(?<=\(["'])|(?=--)){_NAME}(?:["'],{_GAP}| ){_QUOTED}""",
        # ?key=v, KEY=v, key: v
        rf"{_NAME}(?P<sign>=|: ){_BARE}",
        # --key v, %env KEY v
        rf"(?:(?=--)|(?<=env )|(?<='env', ')){_NAME}(?P<sign> = | ){_BARE}",
    )
]
_ASKED_FOR = re.compile(r"(\w{1,100}) *= *[\w.()]{0,60}\b(?:getpass|userdata\.get|get_secret)\(")
_LOGIN = re.compile(rf"\blogin\({_GAP}(?:\w{{1,20}}{_GAP}={_GAP})?{_QUOTED}")

_MOST_OBJECTS, _MOST_ENTRIES, _MOST_ITEMS, _DEEPEST = 3000, 200, 8, 4


@functools.lru_cache(maxsize=4096)
def _trust(name: str) -> int:
    words = [word.lower() for word in _WORDS.findall(name)]
    if not words or words[-1] in _NOT_THE_VALUE or name in ("PWD", "OLDPWD"):
        return _NOTHING
    if words[-1] in _SURE_ENDINGS or _SURE.search(" ".join(words)):
        return _ANYTHING
    if words[-1].endswith("token") and _OF_TEXT.isdisjoint(words):
        return _ALL_BUT_A_WORD if words == ["token"] else _ANYTHING
    if words[-1] in _CAPITAL_ENDINGS and len(words) > 1 and not name.islower():
        return _ALL_BUT_A_WORD
    return _RANDOM_TEXT if _HINT.search(" ".join(words)) else _NOTHING


def is_secret_name(name: str) -> bool:
    return _trust(name) >= _ALL_BUT_A_WORD


def _looks_random(value: str) -> bool:
    """Does it hold a UUID, or a long word in which letters and digits alternate?"""
    words = re.findall(r"[A-Za-z0-9]{12,}", re.sub(r"(?<=[0-9a-f]{4})-(?=[0-9a-f]{4})", "", value))
    return any(len(re.findall(r"\d+", word)) >= 2 for word in words)


def named(name: str, value: str) -> Iterator[str]:
    """The secrets in a value that goes under this name."""
    trust, value = _trust(name), value.strip()
    if trust == _NOTHING or len(value) < _SHORTEST or (name == "pwd" and value.startswith("/")):
        return
    is_word = re.fullmatch(r"[A-Za-z][a-z_]{0,19}", value)
    if trust == _ANYTHING or (trust == _ALL_BUT_A_WORD and not is_word) or _is_one_random_word(value):
        yield value
        yield from (line for line in map(str.strip, value.splitlines()) if len(line) >= 16)


def _is_one_random_word(value: str) -> bool:
    return bool(re.fullmatch(r"[\w+/=-]{12,400}", value)) and _looks_random(value)


def in_text(text: str) -> Iterator[str]:
    """The secrets in code, output, a URL, or a file of settings."""
    yield from (found[0] for found in _ISSUED.finditer(text))
    yield from (found["value"] for found in _LOGIN.finditer(text) if len(found["value"]) >= _SHORTEST)
    for found in _ANNOUNCEMENT.finditer(text):
        for word in _RUN_OF_TEXT.finditer(text, found.end(), found.end() + _ANNOUNCED_WITHIN + 400):
            if word.start() < found.end() + _ANNOUNCED_WITHIN and _looks_random(word[0]):
                yield word[0]
    for pattern in _PAIRS:
        for found in pattern.finditer(text):
            name, value, before = found["name"], found["value"], text[found.start() - 1 : found.start()]
            if "quote" in pattern.groupindex:
                is_literal = not re.search(r"\{\w[^}]{0,200}\}", value)  # else it is a template
            else:  # in Python, `token=other_name` holds no secret
                is_setting = (
                    found["lead"] or before in ("?", "&") or (name.isupper() and found["sign"] != ": ")
                )
                is_literal = not value.startswith("$") and bool(is_setting or _is_one_random_word(value))
            if is_literal:
                yield from named(name, value)


def in_variables(variables: Iterable[tuple[str, object]]) -> Iterator[str]:
    """The secrets in variables, and in the dictionaries, lists and objects near them."""
    pending, seen = [(name, value, 0) for name, value in variables], set[int]()
    budget = len(pending) + _MOST_OBJECTS
    for name, value, depth in pending:
        if type(value) is bytes and len(value) < 4000 and _trust(name):
            yield from named(name, value.decode(errors="replace"))
        elif type(value) is str:
            yield from named(name, value)
            if "://" in value[:20] and len(value) < 4000:
                yield from in_text(value)
        elif depth < _DEEPEST and len(pending) < budget and id(value) not in seen:
            seen.add(id(value))
            pending += [(key, held, depth + 1) for key, held in _members(name, value)]


def _members(name: str, value: Any) -> Iterable[tuple[str, object]]:
    """Each with the name that it goes under. None of the object's own code runs."""
    cls, entries = type(value), list[tuple[object, object]]()
    if str(cls.__module__).startswith("colabguard."):  # a placeholder's token is none
        return ()
    if cls is list or cls is tuple:
        entries = [("", item) for item in value[:_MOST_ITEMS]]
    elif issubclass(cls, dict):
        entries = list(itertools.islice(dict.items(value), _MOST_ENTRIES))
    elif issubclass(cls, type):
        entries = list(vars(value).items()) if value.__module__ == "__main__" else []
    elif cls.__dictoffset__ and not issubclass(cls, types.ModuleType | types.FunctionType):
        entries = list(itertools.islice(object.__getattribute__(value, "__dict__").items(), _MOST_ENTRIES))
    # In `tokens = {"hf": ...}` or `auth = (user, ...)`, the holder's name speaks for what it holds.
    holds_keys = name.lower().endswith(("keys", "secrets", "passwords")) and is_secret_name(name[:-1])
    inherited = name[:-1] if holds_keys else "key" if _trust(name) else ""
    return (
        (key if _trust(key) > _trust(inherited) or not inherited else inherited, held)
        for key, held in entries
        if type(key) is str
    )


def asked_for_in(code: str) -> list[str]:
    """The variables into which it reads a secret from the user or the front end."""
    return _ASKED_FOR.findall(code)
