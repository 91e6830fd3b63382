"""Notebook process: raise a guarded cell's exception here, with the traceback that the child made."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from colabguard.compat.jupyter import send_traceback
from colabguard.log import BestEffort
from colabguard.model.findings import Raised


def stand_in(raised: Raised) -> BaseException:
    """For an exception that could not come back. It has the type, where this process knows it."""
    cls = getattr(sys.modules.get(raised.module), raised.name, None)
    if isinstance(cls, type) and issubclass(cls, BaseException):
        with BestEffort("making the exception again"):
            return cls(raised.message)
    error: BaseException = type(raised.name, (RuntimeError,), {"__module__": raised.module})(raised.message)
    return error


def was_raised_in_child(error: BaseException | None) -> bool:
    """And again here, by `raise_as_cell`."""
    entry = error.__traceback__ if error is not None else None
    while entry and entry.tb_next:
        entry = entry.tb_next
    return entry is not None and entry.tb_frame.f_code is raise_as_cell.__code__


def raise_as_cell(shell: Any, error: BaseException, traceback: list[str]) -> NoReturn:
    """IPython asks an exception how to show it, except for syntax errors. So its method is replaced, once."""
    own = vars(shell).get("showtraceback")

    def restore(*_: object) -> None:
        if vars(shell).get("showtraceback") is show:
            del shell.showtraceback
            if own:
                shell.showtraceback = own

    def show(*args: Any, **kwargs: Any) -> None:
        restore()
        if sys.exc_info()[1] is not error:
            shell.showtraceback(*args, **kwargs)
        elif traceback:
            sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
            send_traceback(shell, error, traceback)
            if shell.call_pdb:  # as after `%pdb on`
                shell.debugger(force=True)

    shell.showtraceback = show
    raise error
