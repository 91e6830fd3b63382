"""Notebook process: the %%guarded and %guard magics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from colabguard.model.options import Options
from colabguard.notebook import flags
from colabguard.notebook.cells import check_body


@magics_class
class GuardMagics(Magics):
    """Reads the line of each magic, and passes it on."""

    def __init__(
        self,
        shell: Any,
        defaults: Callable[[], Options],
        run_cell: Callable[[str, Options], None],
        run_command: Callable[[str, dict[str, Any]], None],
        run_routed_cell: Callable[[], None],
    ) -> None:
        super().__init__(shell)
        self._defaults, self._run_cell, self._run_command = defaults, run_cell, run_command
        self.run_routed_cell = run_routed_cell  # see routing.py

    @cell_magic
    def guarded(self, line: str, cell: str | None = None) -> None:
        if cell is None:
            raise UsageError("%%guarded must be the first line of code in its cell.")
        try:
            options = flags.options_from(line, self._defaults())
        except flags.HelpShown:
            print("\nThe cell was not run. Remove --help to run it.")
            return
        check_body(cell)
        self._run_cell(cell, options)

    @line_magic
    def guard(self, line: str) -> None:
        try:
            command, arguments = flags.command_from(line)
        except flags.HelpShown:
            return
        self._run_command(command, arguments)

    # What `%%guarded?` and `%guard?` show.
    guarded.__doc__, guard.__doc__ = flags.GUARDED.format_help(), flags.GUARD.format_help()
