"""Runs a script of `%guard repro`, and writes down how it ended: `launcher SCRIPT OUTCOME PACKAGE...`.

It may run under another interpreter, so it needs only the standard library. OUTCOME is made, empty,
once the packages are imported. If Python gets to see the end, it then holds a `ScriptEnding`.
"""

from __future__ import annotations

import importlib
import json
import os
import runpy
import sys


def _protect_files() -> None:
    """Keep a journal from Python, on a machine that has no preloaded library for that."""
    ours = os.environ.pop("COLABGUARD_HOME").split(os.pathsep)
    sys.path += ours
    from colabguard.files import hiding

    del sys.path[-len(ours) :]  # the other interpreter must not find our packages
    hiding.hide_all_changes(os.environ.pop("COLABGUARD_TRIAL"))


def main() -> None:
    script, outcome, *packages = sys.argv[1:]
    del sys.argv[1:]
    for package in packages:
        importlib.import_module(package)
    if "COLABGUARD_TRIAL" in os.environ:
        _protect_files()
    errors: list[dict[str, str]] = []
    with open(outcome, "w") as file:
        try:
            runpy.run_path(script, run_name="__main__")
        except BaseException as raised:
            error: BaseException | None = raised
            while error is not None and len(errors) < 5:
                errors.append({"name": type(error).__name__, "message": str(error)})
                error = error.__cause__ or error.__context__
            raise
        finally:
            json.dump({"errors": errors}, file)


if __name__ == "__main__":
    main()
