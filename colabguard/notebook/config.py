"""Notebook process: `%config ColabGuard.<option> = ...`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import traitlets
from traitlets.config import Configurable

from colabguard.model.options import Options
from colabguard.notebook import flags
from colabguard.rundir.homes import cache_folder

_READERS = {
    "timeout": flags.seconds,
    "step_timeout": flags.seconds,
    "notice_after": flags.seconds,
    "max_memory": flags.size,
    "disk_limit": flags.size,
    "snapshot_every": flags.cadence,
}


def _option(default: object, text: str) -> Any:
    return traitlets.Any(default, help=text).tag(config=True)


class ColabGuard(Configurable):
    """The defaults of %%guarded."""

    timeout = _option(None, "The time after which a cell is stopped, such as 600 or '10m'.")
    step_timeout = _option(None, "The time without a finished step after which a cell is stopped.")
    max_memory = _option(None, "The memory at which a cell is stopped, such as '8GB'.")
    snapshot_every = _option(
        "auto", "Steps (100), a time ('30s'), 'off', or 'auto' for under 2% of the time."
    )
    notice_after = _option(30, "Seconds without a step or output after which a notice is shown.")
    disk_limit = _option("5GB", "The most that snapshots may take.")
    directory = _option("", "Where reports and snapshots are kept. The default is in ~/.cache/colabguard.")
    nan = traitlets.CaselessStrEnum(
        ["stop", "warn", "off"], "stop", help="What to do at a non-finite weight."
    ).tag(config=True)
    why = traitlets.Bool(False, help="Replay each failure at once.").tag(config=True)
    blocking = traitlets.Bool(
        None,
        allow_none=True,
        help="Set CUDA_LAUNCH_BLOCKING=1 in the child. None: unless there are several GPUs.",
    ).tag(config=True)
    view = traitlets.CaselessStrEnum(
        ["auto", "widget", "html", "text"], "auto", help="How a run is shown."
    ).tag(config=True)

    @traitlets.validate(*_READERS, "directory")
    def _check(self, proposal: Any) -> Any:
        name, value = proposal["trait"].name, proposal["value"]
        try:
            if name == "directory":
                return value and os.path.abspath(os.path.expanduser(value))
            if value is not None or proposal["trait"].default_value is not None:
                _READERS[name](value)
        except (ValueError, TypeError) as error:
            # Or each later %config would trip over it again.
            self.config.ColabGuard.pop(name, None)
            raise traitlets.TraitError(f"ColabGuard.{name}: {error}") from None
        return value

    def options(self) -> Options:
        read: Any = {
            name: getattr(self, name) and reader(getattr(self, name)) for name, reader in _READERS.items()
        }
        nan: Any = self.nan
        return Options(
            snapshots=read.pop("snapshot_every"), nan=nan, why=self.why, blocking=self.blocking, **read
        )

    def runs_folder(self) -> Path:
        return Path(self.directory) if self.directory else cache_folder() / "runs"
