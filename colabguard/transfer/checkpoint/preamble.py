"""What a new process must do before the variables make sense in it: imports, settings and magics."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import xxhash
from IPython.core.getipython import get_ipython

from colabguard.code.cells import analyse, is_our_magic, line_magic_in
from colabguard.code.origins import is_interpreters_folder, local_modules
from colabguard.log import OptionalFeature
from colabguard.model.errors import describe
from colabguard.model.units import listed
from colabguard.transfer import process_settings
from colabguard.transfer.pickling.placeholder import Placeholder
from colabguard.transfer.process_settings import services

_SETTING_MAGICS = {"load_ext", "autoreload", "aimport", "matplotlib", "config", "alias"}


@dataclass
class Preamble:
    """What the notebook's code has asked of its process."""

    imports: dict[str, None] = field(default_factory=dict)
    magics: dict[tuple[str, str], None] = field(default_factory=dict)  # the name and the line of each
    assignments: set[tuple[str, ...]] = field(default_factory=set)  # `a.b = ...`
    _texts: dict[str, tuple[object, str]] = field(
        default_factory=dict
    )  # of own modules: the spec, and a hash

    def note_code(self, python: str) -> None:
        """Note the imports, attribute assignments and setting magics of code that has run."""
        code = analyse(python)
        self.imports.update(dict.fromkeys(name for name in code.imports if name in sys.modules))
        self.assignments |= code.assigned_attributes
        for name, line in filter(None, map(line_magic_in, code.tree.body)):
            if name in _SETTING_MAGICS and line and not is_our_magic(name, line):
                self.magics.pop((name, line), None)
                self.magics[name, line] = None

    def capture(self, inherited: Mapping[str, str], problems: list[str]) -> dict[str, Any]:
        """Return the preamble and the settings as plain data.

        Of the environment, it has only what the notebook has changed.
        """
        settings = process_settings.hand_over(problems)
        environment = settings.pop("environment", {})
        for service in services():  # its address means nothing to a later process
            environment.pop(service.address, None)
        process = settings.pop("process", {})
        process.pop("argv", None)
        # Where Python and its packages are is for the next process to know.
        process["path"] = [
            None if is_interpreters_folder(folder) else folder for folder in process.get("path", ())
        ]
        return {
            "imports": list(self.imports),
            "modules": [setting.module for setting in process_settings.in_use().values()],
            "own modules": self._own_modules(),
            "magics": list(self.magics),
            "assignments": sorted(self.assignments),
            "environment": {
                name: value for name, value in environment.items() if inherited.get(name) != value
            },
            "process": process,
            # One by one, as a library may be missing when they are read.
            "settings": {name: cloudpickle.dumps(values) for name, values in settings.items()},
        }

    def _own_modules(self) -> dict[str, str]:
        """Return a hash of the file of each of the user's modules, as it was when imported or reloaded."""
        for module in local_modules():
            if (spec := vars(module).get("__spec__")) is not self._texts.get(module.__name__, [self])[0]:
                self._texts[module.__name__] = spec, _hash_of(module)
        return {name: text for name, (_, text) in self._texts.items()}

    def begin(self, saved: dict[str, Any]) -> list[str]:
        """Take over a saved preamble, and restore its environment and path. Returns what to tell the user.

        Call it before anything is imported.
        """
        self.imports.update(dict.fromkeys(saved["imports"]))
        self.magics.update(dict.fromkeys(filter(_is_text, saved["magics"])))
        self.assignments.update(saved["assignments"])
        environment = {name: value for name, value in saved["environment"].items() if type(value) is str}
        process = {name: value for name, value in saved["process"].items() if type(value) is not Placeholder}
        process["path"] = _merged_path(process["path"])
        notes = process_settings.apply(
            {"environment": environment, "process": process}, process_settings.EARLY
        )
        if secret := [
            f"`{name}`" for name in saved["environment"].keys() - environment.keys() - os.environ.keys()
        ]:
            notes.append(f"Secrets are never stored, so the environment lacks {listed(sorted(secret))}.")
        return notes

    def end(self, saved: dict[str, Any]) -> list[str]:
        """Repeat the magics and restore the other settings. Returns what to tell the user.

        Call it after the variables are loaded, as the magics may use them.
        """
        notes = []
        settings = {}
        shell: Any = get_ipython()
        for name, line in self.magics:
            try:
                shell.run_line_magic(name, line)
            except Exception as error:
                notes.append(f"`%{name} {line}` could not be repeated ({describe(error)}).")
        for name, setting in process_settings.in_use().items():
            if name in saved["settings"]:
                with OptionalFeature(f"{setting.title} could not be put back"):
                    settings[name] = pickle.loads(saved["settings"][name])
        return notes + process_settings.apply(settings, process_settings.LATE, whole=True)


def edited_modules(saved: dict[str, Any]) -> set[str]:
    """Return the user's modules that were imported from another text than the checkpoint's process had."""
    texts = saved["own modules"].items()
    return {name for name, text in texts if name in sys.modules and _hash_of(sys.modules[name]) != text}


def _hash_of(module: types.ModuleType) -> str:
    with contextlib.suppress(OSError):
        return xxhash.xxh3_64_hexdigest(Path(module.__file__ or "").read_bytes())
    return ""


def _merged_path(saved: list[Any]) -> list[str]:
    """Return this process's `sys.path`, with the user's folders before or after it, as they were."""
    first = saved.index(None) if None in saved else len(saved)
    before, after = (
        [folder for folder in part if _is_text(folder)] for part in (saved[:first], saved[first:])
    )
    return list(dict.fromkeys([*before, *sys.path, *after]))


def _is_text(value: Any) -> bool:
    """Return whether this is a string or a tuple of strings, with no placeholder for a secret."""
    return all(map(_is_text, value)) if type(value) is tuple else type(value) is str
