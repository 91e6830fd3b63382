"""A snapshot names colabguard's classes and functions by module. Each such name must be found for ever."""

import importlib
import pickle
import pkgutil
import shutil
from typing import ClassVar

import pytest

import colabguard
from colabguard.rundir.old_formats import present_name
from colabguard.transfer.pickling.components import StateComponent
from tests.differential import scenarios
from tests.folders import STORED


def listed():
    rows = [
        line.split() for line in (STORED / "names.txt").read_text().splitlines() if not line.startswith("#")
    ]
    return {(f"colabguard.{module}", name) for module, *names in rows for name in names}


def names_in(path):
    """What the pickles in a file name of ours."""
    found = set()

    class Lister(pickle._Unpickler):
        """Calls nothing: each call and each change of an object just leaves something on the stack."""

        def find_class(self, module, name):
            found.add((module, name))

        def persistent_load(self, number): ...

        def drop(count):
            return lambda self: self.stack.__delitem__(slice(-count, None))

        dispatch: ClassVar = pickle._Unpickler.dispatch | {
            **dict.fromkeys(pickle.REDUCE + pickle.NEWOBJ + pickle.BUILD + pickle.APPEND, drop(1)),
            **dict.fromkeys(pickle.NEWOBJ_EX + pickle.SETITEM, drop(2)),
            **dict.fromkeys(pickle.APPENDS + pickle.SETITEMS + pickle.ADDITEMS, pickle._Unpickler.pop_mark),
            pickle.FROZENSET[0]: pickle._Unpickler.load_tuple,
        }

    with path.open("rb") as file:
        lister = Lister(file)
        while file.peek(1).startswith(pickle.PROTO):  # the order of the sets may follow
            lister.load()
    return {(module, name) for module, name in found if module.startswith("colabguard.")}


def test_every_listed_name_is_found():
    for stored in listed():
        module, name = present_name(*stored)
        assert hasattr(importlib.import_module(module), name), f"{stored} needs a row in old_formats.py"
        assert not module.startswith("colabguard.child"), "the notebook would import the child's code"


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("**/snapshots/*/objects")), ids=lambda path: path.parts[-5]
)
def test_stored_snapshots_name_only_what_is_listed(path):
    assert set() < names_in(path) <= listed()


def test_stored_checkpoints_name_only_what_is_listed():
    found = set().union(*map(names_in, STORED.glob("checkpoints/*/*/groups/*/objects")))
    assert set() < found <= listed()


def test_every_component_is_listed():
    for module in pkgutil.walk_packages(colabguard.__path__, "colabguard."):
        if ".libraries." in module.name or ".transfer." in module.name:
            importlib.import_module(module.name)
    classes = [StateComponent]
    for cls in classes:
        classes += cls.__subclasses__()
    ours = {(cls.__module__, cls.__name__) for cls in classes if cls.__module__.startswith("colabguard.")}
    assert ours - listed() == set()


@pytest.mark.parametrize("file", ["python", "arrays", "torch"])
def test_new_snapshots_name_only_what_is_listed(nb, file):
    """Each cell of each scenario is followed by a snapshot of all that it has made or changed."""
    found = set()
    for scenario in scenarios(file):
        nb.ok("%reset -f")
        for cell in scenario.values[0]:
            if "# raises" in cell or cell.startswith(("# plain", "%%")):
                nb.run(cell)
            else:
                nb.guarded(f"{cell}\nfor _step in range(2): len('')", "--snapshot-every 1")
        for path in nb.folder.glob("runs/*/snapshots/0*/objects"):
            found |= names_in(path)
        shutil.rmtree(nb.folder / "runs", ignore_errors=True)
    assert len(found) > 10
    assert found - listed() == set(), "add these to tests/stored/names.txt"
