"""Each phase crossed with each fault. The faults are real, and fire from the user's own hooks."""

import functools
import os
import re
from pathlib import Path

import pytest

from tests.cells import SEGFAULT

FAULTS = {
    "segfault": SEGFAULT,
    "sigkill": "os.kill(os.getpid(), 9)",
    "exit": "os._exit(3)",
    "hang": "signal.pause()",
    "interrupt": "threading.Event().wait()",
    "notebook-killed": "signal.pause()",
    # No file of this process may grow, so a write fails as it does on a full disk.
    "full-disk": "resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))",
}
KINDS = {"segfault": "crash", "sigkill": "crash", "exit": "exit", "hang": "hang", "interrupt": "interrupted"}
TRAP = """
import os, resource, signal, threading
def fire(phase):
    if os.path.exists(f"armed-{{phase}}") and os.getpid() != {notebook}:
        os.unlink(f"armed-{{phase}}")
        open(os.path.join(os.environ["TRITON_CACHE_DIR"], "fired"), "w").close()
        {fault}
"""
SETUP = """
from trap import fire
class Trap:
    def __init__(self): fire("send")
    def __reduce__(self):
        if "finished" in globals(): fire("return"); fire("checkpoint")
        elif len(state) > 4: fire("snapshot")
        return Trap, ()
trap, state = Trap(), []
"""
CELL = "for i in range(6):\n    state.append(trap and i)\n    if i == 4: fire('run')\nfinished = True"
NEW = list(range(6))


def has_fired(notebook):
    """The trap leaves its sign in a compiler's cache, which a replay writes for real."""
    return (notebook.folder / "cache" / "fired").exists()


def leftovers(notebook):
    """Processes and folders, beyond one keeper, one child and the inputs of the last failure."""
    notebook.guarded("pass")
    family = notebook.family()
    scratch = Path(family[-1].cmdline()[-2]).parent
    folders = sorted(re.sub(r"-\d+", "", path.name) for path in scratch.iterdir() if path.is_dir())
    return family[2:], [
        name
        for at, name in enumerate(folders)
        if name not in ("child", "in", "store") or name in folders[:at]
    ]


def run_into(notebook, phase, fault, command):
    """Arm the trap and run. Faults that come from outside are dealt once the trap has fired."""
    (notebook.folder / f"armed-{phase}").touch()

    def fired():
        return has_fired(notebook)

    def act():
        return notebook.interrupt() if fault == "interrupt" else True

    return notebook.run(command, until=(fired, act) if fault in ("interrupt", "notebook-killed") else None)


@pytest.fixture
def trapped(start, tmp_path):
    def prepare(fault, resident=False):
        (cache := tmp_path / "cache").mkdir(exist_ok=True)
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        notebook = start(env={"PYTHONPATH": path, "TRITON_CACHE_DIR": str(cache)}, resident=resident)
        notebook.guarded("pass")
        (tmp_path / "trap.py").write_text(TRAP.format(notebook=notebook.process.pid, fault=FAULTS[fault]))
        notebook.ok("import importlib; importlib.invalidate_caches()" + SETUP)
        return notebook

    return prepare


def assert_lost(notebook, start, listed=True):
    scratch = Path(notebook.family()[0].cmdline()[6])
    assert notebook.kill() == []
    assert not scratch.exists()
    assert not listed or "lost" in start().ok("%guard runs").stdout


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("phase", ["send", "run", "snapshot", "return"])
def test_a_fault_in_a_phase_of_the_run(trapped, start, phase, fault):
    notebook = trapped(fault)
    limit = "--step-timeout 1" if fault == "hang" else ""
    output = run_into(notebook, phase, fault, f"%%guarded --snapshot-every 2 {limit}\n{CELL}")
    assert has_fired(notebook)
    if fault == "notebook-killed":
        assert_lost(notebook, start)
        return
    obeyed = fault == "interrupt" and phase in ("run", "snapshot")
    if fault == "full-disk":
        assert "results could not be sent back" in output.traceback
    else:
        report = notebook.report()
        assert (report["kind"], report["phase"]) == (KINDS[fault], "run" if obeyed else phase), output.text
    assert notebook.value("state") == (NEW[: 5 if phase == "run" else 6] if obeyed else [])
    if phase in ("run", "snapshot"):
        notebook.ok("%guard restore")
        assert notebook.value("state") == NEW[:4]
    assert notebook.guarded("print(6 * 7)").stdout == "42\n"
    assert leftovers(notebook) == ([], [])


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("phase", ["run", "snapshot"])
def test_a_fault_in_a_cell_under_guard_all(trapped, start, phase, fault):
    notebook = trapped(fault, resident=True)
    notebook.ok(f"%guard all --snapshot-every 2 {'--step-timeout 1' * (fault == 'hang')}")
    output = run_into(notebook, phase, fault, CELL)
    assert has_fired(notebook)
    if fault == "notebook-killed":
        assert_lost(notebook, start)
        (later := start()).ok("%guard recover")
        assert later.value("state") == []
        return
    if fault == "full-disk":
        assert (output.error, notebook.value("state")) == (None, NEW)
        return
    obeyed, report = fault == "interrupt", notebook.report()
    assert (report["kind"], report["phase"]) == (KINDS[fault], "run" if obeyed else phase), output.text
    assert notebook.value("state") == (NEW[: 5 if phase == "run" else 6] if obeyed else [])
    notebook.ok("%guard restore")
    assert notebook.value("state") == NEW[:4]
    assert leftovers(notebook) == ([], [])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_checkpoint(trapped, start, fault):
    """It is taken after the cell has ended, so the next cell has to tell."""
    notebook = trapped(fault, resident=True)
    notebook.ok("%guard all --step-timeout 1")
    (notebook.folder / "armed-checkpoint").touch()
    notebook.ok(CELL)
    fired = functools.partial(has_fired, notebook)
    if fault == "notebook-killed":
        notebook.run("pass", until=(fired, lambda: True))
        assert_lost(notebook, start, listed=False)
        (later := start()).ok("%guard recover")
        assert later.value("state") == []
        return
    output = notebook.run("print(state)")
    assert fired()
    if fault in ("hang", "interrupt"):  # the one object is given up
        assert output.stdout == f"{NEW}\n" and "Checkpoints leave out `trap`" in output.stderr
    elif fault == "full-disk":
        assert output.stdout == f"{NEW}\n" and "File too large" in output.stderr
        assert not notebook.ok("state += []").stderr + notebook.ok("pass").stderr
        assert "No checkpoint has been written since before cell" in notebook.run(SEGFAULT).text
        assert notebook.value("state") == []
    else:
        assert (output.error, output.stdout) == ("GuardError", "")
        assert "while it saved `trap`" in output.traceback and "as they were before cell" in output.traceback
        assert notebook.value("state") == []
    assert notebook.ok("print(6 * 7)").stdout == "42\n"
    assert leftovers(notebook) == ([], [])


@pytest.mark.parametrize("resident", [False, True], ids=["guarded", "all"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_replay(trapped, start, fault, resident):
    notebook = trapped(fault, resident)
    notebook.guarded(f"{CELL}\nstate[99]", "--step-timeout 1")
    output = run_into(notebook, "run", fault, "%guard why")
    if fault == "notebook-killed":
        assert_lost(notebook, start, listed=False)
        return
    said = {
        "interrupt": "KeyboardInterrupt",
        "full-disk": "It happened again",
        "hang": "ran out of time",
    }.get(fault, "did not happen again")
    assert said in output.text
    assert (notebook.report()["kind"], notebook.value("state")) == ("exception", NEW)
    assert leftovers(notebook) == ([], [])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_the_start(trapped, start, tmp_path, fault):
    notebook = trapped(fault)
    always = "import trap\nopen('armed-start', 'w').close()\ntrap.fire('start')\n"
    (tmp_path / "sitecustomize.py").write_text(always)
    notebook.ok(
        "from colabguard.supervisor.monitor import time_limits; time_limits.LONGEST_START = 1"
        if fault == "hang"
        else ""
    )
    output = run_into(notebook, "start", fault, f"%%guarded --no-blocking\n{CELL}")  # which needs a new child
    (tmp_path / "sitecustomize.py").unlink()
    if fault == "notebook-killed":
        assert_lost(notebook, start, listed=False)
        return
    assert output.error == ("KeyboardInterrupt" if fault == "interrupt" else "GuardError")
    said = {"interrupt": "had not begun", "full-disk": "File too large"}
    assert said.get(fault, "The child could not start") in output.traceback
    assert notebook.value("state") == []
    notebook.ok("%guard reset")
    assert leftovers(notebook) == ([], [])


def test_a_disk_that_is_full_for_a_while_does_not_stop_training(light):
    light.ok("import resource\nstate = []")
    output = light.guarded(
        "for i in range(6):\n    state.append(i)\n"
        "    resource.setrlimit(resource.RLIMIT_FSIZE, (0 if i > 1 else -1, -1))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))",
        "--snapshot-every 2",
    )
    assert (output.error, light.value("state"), light.report()["snapshot"]["count"]) == (None, NEW, 2)
    assert "A snapshot could not be written" in output.stderr


@pytest.mark.soak
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("resident", [False, True])
def test_200_crashes_leak_nothing(start, resident):
    notebook = start(resident=resident)
    notebook.ok("import numpy as np, os\ndata = np.ones(300_000)")
    faults = [FAULTS[name] for name in ("segfault", "sigkill", "exit")]

    def after(crashes):
        for number in range(crashes):
            cell = f"for i in range(3):\n    data[i] += 1\n{faults[number % 3]}"
            assert notebook.guarded(cell, "--snapshot-every 1").error == "CellFailed"
        assert leftovers(notebook) == ([], [])
        notebook.ok("import gc; gc.collect()")
        return notebook.process.num_fds(), notebook.process.num_threads(), notebook.process.memory_info().rss

    before, later = after(20), after(200)
    print(f"descriptors, threads, memory: {before} -> {later}")
    assert later[:2] == before[:2]
    assert later[2] - before[2] < 20 << 20
    # 100 old runs, the last crash, the cell of `leftovers`, and the checkpoints' folder.
    assert len(list((notebook.folder / "runs").iterdir())) <= 102 + resident
    assert notebook.value("data.sum().item()") == 300_000
