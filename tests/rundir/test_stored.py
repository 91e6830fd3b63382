"""Runs that earlier releases stored must open, whole. The folders in stored/ are never regenerated."""

import re
import shutil
import textwrap

import pytest

from colabguard.rundir.runs import Run
from colabguard.supervisor.evidence.collect import collect_lost
from tests.cells import WEIGHTS
from tests.folders import STORED

SETUP = """
import numpy as np, torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
torch.nn.init.constant_(model.weight, 1); torch.nn.init.constant_(model.bias, 0)
opt = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
history, totals = [], np.zeros(2)
"""
CELL = """
for epoch in range(2):
    for i, x in enumerate(torch.eye(2)):
        if len(history) == 3: {}
        loss = model(x).sum()
        opt.zero_grad(); loss.backward(); opt.step()
        history.append(loss.item()); totals[i] += 1
"""
STATE = f"{WEIGHTS}, history, totals.tolist()"


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.glob("[0-9]*")))
def test_a_stored_run_is_shown_restored_and_resumed(start, plain, tmp_path, version):
    shutil.copytree(STORED / version, tmp_path / "runs")
    notebook = start(torch=True)
    listing = notebook.ok("%guard runs").stdout
    assert [line.split()[3] for line in listing.splitlines()] == ["lost", "crash"]
    assert "after 3 good steps" in notebook.ok(f"%guard report {listing.split()[0]}").text
    crashed = listing.splitlines()[1].split()[0]  # by name, as it was another notebook's
    assert "Crashed with SIGSEGV after 3 good steps" in notebook.ok(f"%guard report {crashed}").text

    notebook.ok(SETUP + f"%guard restore {crashed}")
    plain.run(SETUP + CELL.format("raise ValueError"))
    assert notebook.value(STATE) == plain.value(STATE)

    assert notebook.value("[name for name in __import__('sys').modules if 'colabguard.child' in name]") == []

    notebook.ok(SETUP)
    assert notebook.guarded(CELL.format("pass"), f"--resume {crashed}").error is None
    plain.ok(SETUP + CELL.format("pass"))
    assert notebook.value(STATE) == plain.value(STATE)


FUNCTION = (
    "def train(model, opt):\n    own = []"
    + textwrap.indent(CELL, "    ").replace("history.append", "own.append(i); history.append")
    + "    return own\n"
)


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.glob("calls/[0-9]*")))
def test_a_stored_call_is_resumed(nb, plain, version):
    (run,) = (STORED / "calls" / version).iterdir()
    shutil.copytree(run, nb.folder / "runs" / run.name)
    setup, cell = SETUP + FUNCTION.format("pass"), "own = train(model, opt)"
    nb.ok(setup)
    assert nb.guarded(cell, f"--resume {run.name}").error is None
    plain.ok(setup + cell)
    assert nb.value(f"{STATE}, own") == plain.value(f"{STATE}, own")


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.glob("checkpoints/[0-9]*")))
def test_a_stored_checkpoint_is_recovered(start, plain, tmp_path, version):
    shutil.copytree(STORED / "checkpoints" / version, tmp_path / "runs" / "checkpoints")
    notebook = start(torch=True, resident=True)
    (name,) = re.findall(r"%guard recover (\d\S+)", notebook.run("%guard recover").traceback)
    assert "`numbers` (a generator)" in notebook.ok(f"%guard recover {name}").stdout
    plain.ok(SETUP + CELL.format("pass"))
    for kernel in (notebook, plain):
        kernel.ok("history.clear()" + CELL.format("pass"))
    assert notebook.value(STATE) == plain.value(STATE)
    notebook.ok("%guard rebuild")
    assert notebook.value("next(numbers), lock.locked()") == (0, False)


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.glob("scoreboards/[0-9]*")))
def test_a_stored_scoreboard_has_its_whole_curve(version):
    (folder,) = (STORED / "scoreboards" / version).iterdir()
    evidence = collect_lost(Run(folder))
    assert (evidence.good_steps, evidence.last_step.metrics) == (1000, {"loss": 0.001})
    assert [8, 50] in evidence.curves["loss"]
