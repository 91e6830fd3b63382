"""The settings of the shell."""

from __future__ import annotations
import __future__

from typing import Any

from IPython.core.getipython import get_ipython

from colabguard.transfer.process_settings import Setting


def _read_shell(_: Any) -> dict[Any, Any]:
    shell: Any = get_ipython()
    if shell is None:
        return {}
    extensions = shell.extension_manager.loaded - {"colabguard", "autoreload", "storemagic"}
    return {
        "interactivity": shell.ast_node_interactivity,
        "xmode": shell.InteractiveTB.mode,
        "future": shell.compile.flags & __future__.annotations.compiler_flag,
        "precision": getattr(shell.display_formatter.formatters["text/plain"], "float_precision", ""),
        **{("extension", name): True for name in extensions},
    }


def _write_shell(_: Any, key: Any, value: Any) -> None:
    shell: Any = get_ipython()
    if key == "interactivity":
        shell.ast_node_interactivity = value
    elif key == "future":
        shell.compile.flags = shell.compile.flags & ~__future__.annotations.compiler_flag | value
    elif key == "xmode":
        shell.InteractiveTB.set_mode(value)
    elif key == "precision":
        shell.display_formatter.formatters["text/plain"].float_precision = value
    else:
        shell.extension_manager.load_extension(key[1])


SETTINGS = {"shell": Setting("The settings of IPython", "IPython", _read_shell, _write_shell)}
