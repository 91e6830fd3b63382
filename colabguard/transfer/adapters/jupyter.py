"""The shell, comms, widgets and progress bars.

A widget crosses as data, with a comm of the same id on the other side. So the browser sees one
widget throughout, and once the cell has ended its callbacks run in the notebook.
"""

from __future__ import annotations

import sys
from typing import Any

from IPython.core.getipython import get_ipython

from colabguard.transfer.facets import Attributes
from colabguard.transfer.handling import Handling
from colabguard.transfer.instances import Summary, fill, new, raw
from colabguard.transfer.reader import current_reader


def of_shell(*names: str) -> Any:
    found = get_ipython()
    for name in names:
        found = getattr(found, name)
    current_reader().unwatched.add(id(found))
    return found


class Callbacks(Summary):
    def read(self, obj: Any) -> Any:
        return obj._msg_callback, obj._close_callback, obj._closed

    def apply(self, obj: Any, content: Any) -> None:
        obj._msg_callback, obj._close_callback, obj._closed = content
        if obj._closed and (kernel := getattr(get_ipython(), "kernel", None)):
            kernel.comm_manager.comms.pop(obj.comm_id, None)


def new_comm(cls: Any, comm_id: str, target: str) -> Any:
    comm = cls(target_name=target, comm_id=comm_id, primary=False)  # secondary: no comm_open is sent
    if kernel := getattr(get_ipython(), "kernel", None):
        comm.kernel = kernel  # a widget sends nothing through a comm that has none
        kernel.comm_manager.comms.setdefault(comm_id, comm)
    return comm


def _reduce_comm(writer: Any, comm: Any) -> Any:
    state = [(CALLBACKS, CALLBACKS.read(comm))]
    return new_comm, (type(comm), comm.comm_id, comm.target_name), state, None, None, fill


def widget_registry() -> dict[str, Any]:
    module = sys.modules.get("ipywidgets.widgets.widget")
    if module is None:
        return {}
    registry: dict[str, Any] = module._instances if hasattr(module, "_instances") else module.Widget.widgets
    return registry


class WidgetAttributes(Attributes):
    def apply(self, obj: Any, content: Any) -> None:
        super().apply(obj, content)
        if (comm := content.get("_trait_values", {}).get("comm")) is not None:
            widget_registry().setdefault(comm.comm_id, obj)


def forget_comms(keep: set[str]) -> None:
    """In the child, after a cell: its copies must go without telling the browser to close them."""
    if kernel := getattr(get_ipython(), "kernel", None):
        for comm_id in kernel.comm_manager.comms.keys() - keep:
            kernel.comm_manager.comms.pop(comm_id)._closed = True
            widget_registry().pop(comm_id, None)


def new_bar(cls: Any) -> Any:
    """tqdm makes its class's lock in `__new__`."""
    cls.get_lock()
    return new(cls)


def _part(*names: str) -> Handling:
    return Handling(lambda writer, obj: (of_shell, names))


CALLBACKS = Callbacks()
_COMM = Handling(_reduce_comm, (CALLBACKS,))
HANDLINGS: dict[str, Any] = {
    "IPython.core.interactiveshell.InteractiveShell": _part(),
    "ipykernel.kernelbase.Kernel": _part("kernel"),
    "ipykernel.comm.manager.CommManager": _part("kernel", "comm_manager"),
    "comm.base_comm.CommManager": _part("kernel", "comm_manager"),
    "ipykernel.comm.comm.Comm": _COMM,
    "comm.base_comm.BaseComm": _COMM,
    "tqdm.std.tqdm": lambda cls: raw(cls, make=new_bar),
    # Their own __getstate__ drops the observers.
    "ipywidgets.widgets.widget.Widget": lambda cls: raw(cls, WidgetAttributes(), new),
    "traitlets.traitlets.HasTraits": lambda cls: raw(cls, make=new),
}
