"""Both sides of a transfer in one process, for tests that need many of them."""

from colabguard.code.names import needs_of
from colabguard.transfer.buffers.mailboxes import Meter
from colabguard.transfer.buffers.store import Store
from colabguard.transfer.changes import read_changes
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.receive import Received
from colabguard.transfer.send import SendPlan, send


def run_across(namespace, code, folder):
    """Run code on a copy of the namespace, and patch the original. Returns the bytes that came back."""
    there, back = folder / "in", folder / "out"
    there.mkdir()
    back.mkdir()
    here, child = Namespace(namespace), Namespace({"__name__": "__main__"})
    sent = send(here, SendPlan(needs_of(code)), there, Store(folder / "store"), Meter())
    received = Received(child, there, sent.header, Meter())
    exec(code, child.globals)
    size = received.write_changes(back, (), {}, Meter())
    read_changes(here, sent, back, Meter()).apply(here)
    return size
