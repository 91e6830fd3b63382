"""Runs a script of `%guard repro`, and writes down how it ended: `launcher SCRIPT OUTCOME PACKAGE...`.

It may run under another interpreter, so it imports only the standard library. OUTCOME is made, empty,
once the packages are imported. If Python gets to see the end, it then holds a `ScriptEnding`.
"""

from __future__ import annotations

import importlib
import json
import runpy
import sys


def main() -> None:
    script, outcome, *packages = sys.argv[1:]
    del sys.argv[1:]
    for package in packages:
        importlib.import_module(package)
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
