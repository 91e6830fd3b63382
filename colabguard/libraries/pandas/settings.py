"""The options of pandas, and the methods that `tqdm.pandas()` gives it."""

from __future__ import annotations

import inspect
from typing import Any

from colabguard.libraries.pandas import compat
from colabguard.transfer.pickling.components import KEYS
from colabguard.transfer.process_settings import Setting


def _read_progress(pandas: Any) -> dict[str, Any]:
    """`tqdm.pandas()` adds methods to pandas' classes, and its arguments are in their closure."""
    method = vars(pandas.DataFrame).get("progress_apply")
    held = inspect.getclosurevars(method).nonlocals if inspect.isfunction(method) else {}
    if "cls" not in held:
        return {}
    options = {name: value for name, value in held.get("tqdm_kwargs", {}).items() if type(value) in KEYS}
    return {"tqdm": (held["cls"], options)}


def _write_progress(_: Any, key: str, value: Any) -> None:
    cls, options = value
    cls.pandas(**options)


SETTINGS = {
    "pandas": Setting(
        "The options of pandas",
        "pandas",
        lambda _: compat.options(),
        lambda pandas, key, value: pandas.set_option(key, value),
    ),
    "pandas progress": Setting("`tqdm.pandas()`", "pandas", _read_progress, _write_progress),
}
