"""IPython and its widgets: how their objects cross, and the settings of the shell."""

from __future__ import annotations
import __future__

from typing import Any

from IPython.core.getipython import get_ipython

from colabguard.compat.jupyter import comm_among, comm_state, set_comm_state, widget_registry
from colabguard.transfer.adapters.instances import Summary, fill, new, raw
from colabguard.transfer.pickling.components import Attributes
from colabguard.transfer.pickling.reader import current_reader
from colabguard.transfer.pickling.type_adapter import TypeAdapter, TypeSupport
from colabguard.transfer.process_settings import Setting

PACKAGES = ("IPython",)


def of_shell(*names: str) -> Any:
    found = get_ipython()
    for name in names:
        found = getattr(found, name)
    current_reader().unwatched.add(id(found))
    return found


class Callbacks(Summary):
    """The functions that a comm calls for a message, and on closing."""

    def read(self, obj: Any) -> Any:
        return comm_state(obj)

    def apply(self, obj: Any, content: Any) -> None:
        set_comm_state(obj, content)
        *_, is_closed = content
        if is_closed and (kernel := getattr(get_ipython(), "kernel", None)):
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


class WidgetAttributes(Attributes):
    """The attributes of an ipywidgets widget."""

    def apply(self, obj: Any, content: Any) -> None:
        super().apply(obj, content)
        if (comm := comm_among(content)) is not None:
            widget_registry().setdefault(comm.comm_id, obj)


def _send_widget_states() -> None:
    for widget in list(widget_registry().values()):
        widget.send_state()


def _part(*names: str) -> TypeAdapter:
    return TypeAdapter(lambda writer, obj: (of_shell, names))


CALLBACKS = Callbacks()
_COMM = TypeAdapter(_reduce_comm, (CALLBACKS,))
ADAPTERS = TypeSupport(
    {
        "IPython.core.interactiveshell.InteractiveShell": _part(),
        "ipykernel.kernelbase.Kernel": _part("kernel"),
        "ipykernel.comm.manager.CommManager": _part("kernel", "comm_manager"),
        "comm.base_comm.CommManager": _part("kernel", "comm_manager"),
        "ipykernel.comm.comm.Comm": _COMM,
        "comm.base_comm.BaseComm": _COMM,
        # Their own __getstate__ drops the observers.
        "ipywidgets.widgets.widget.Widget": lambda cls: raw(cls, WidgetAttributes(), new),
        "traitlets.traitlets.HasTraits": lambda cls: raw(cls, make=new),
    },
    show_restored=_send_widget_states,
)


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
