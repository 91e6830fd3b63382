"""Both sides of a transfer in one process, for tests that need many of them."""

from colabguard.transfer.buffers import Meter
from colabguard.transfer.changes import read_changes
from colabguard.transfer.names import needs_of
from colabguard.transfer.receive import Received
from colabguard.transfer.send import Order, send
from colabguard.transfer.site import Site
from colabguard.transfer.store import Store


def run_across(namespace, code, folder):
    """Run code on a copy of the namespace, and patch the original. Returns the bytes that came back."""
    there, back = folder / "in", folder / "out"
    there.mkdir()
    back.mkdir()
    here, child = Site(namespace), Site({"__name__": "__main__"})
    sent = send(here, Order(needs_of(code)), there, Store(folder / "store"), Meter())
    received = Received(child, there, sent.header, Meter())
    exec(code, child.namespace)
    size = received.write_changes(back, (), {}, Meter())
    read_changes(here, sent, back, Meter()).apply(here)
    return size
