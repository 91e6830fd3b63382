"""A disk that is full or stalled, and a simulated Drive."""

import os
import re

import pytest

from tests.cells import SEGFAULT

GROWING = "for i in range(6):\n    state += 1\n"
# Simulated: only /dev/shm has room, or not even that.
FULL = (
    "import shutil\nreal = shutil.disk_usage\n"
    "shutil.disk_usage = lambda path: real(path)._replace(free=1 << 30 if {} in str(path) else 1000)\n"
)


def test_failing_snapshots_are_said_at_once_and_after_the_crash(start):
    notebook = start()
    notebook.ok("%config ColabGuard.disk_limit = '1MB'\nimport numpy as np\nstate = np.zeros(500_000)")
    os.mkfifo(gate := notebook.folder / "gate")
    cell = f"{GROWING}open('gate').read()\n{SEGFAULT}"
    output = notebook.guarded(
        cell, "--snapshot-every 1", on=notebook.when("could not be written", lambda: gate.write_text(""))
    )
    assert output.stderr.count("more than ColabGuard.disk_limit") == 1
    assert "The last 6 attempts at a snapshot failed" in output.shown("text/plain")
    assert "more than ColabGuard.disk_limit" in output.shown("text/plain")
    assert "none could be written" in notebook.guarded(cell, "--resume").traceback


def test_results_that_do_not_fit_the_disk_come_back_through_memory(start):
    notebook = start()
    notebook.ok("import numpy as np\nstate = np.zeros(500_000)")
    before = set(os.listdir("/dev/shm"))
    assert notebook.guarded(FULL.format("'/dev/shm'") + GROWING).error is None
    assert notebook.value("int(state.sum())") == 3_000_000
    assert not [name for name in set(os.listdir("/dev/shm")) - before if name.startswith("colabguard")]


def test_results_that_fit_nowhere_are_said_to_be_lost(start):
    notebook = start()
    notebook.ok("import numpy as np\nstate = np.zeros(500_000)")
    said = notebook.guarded(GROWING + FULL.format("'nowhere'"), "--snapshot-every 2").traceback
    assert re.search(r"The cell ran, but .* needs 3.8 MB of disk.* snapshot of step 6", said)


def test_what_is_pruned_takes_no_room_in_the_trash(start, tmp_path):
    """The simulated trash is a second link to each file."""
    notebook = start()
    notebook.ok("import numpy as np, os, pathlib\nstate = np.zeros(500_000)\nos.mkdir('trash')")
    link = """
    for file in pathlib.Path("runs").rglob("snapshots/*/*"):
        if file.stat().st_nlink == 1: os.link(file, f"trash/{file.stat().st_ino}")
    file = None
    """

    def in_trash():
        return [
            found.st_size for found in map(os.stat, (tmp_path / "trash").iterdir()) if found.st_nlink == 1
        ]

    notebook.guarded(GROWING + link, "--snapshot-every 1")
    by_child = len(in_trash())
    notebook.ok("%config ColabGuard.disk_limit = '9MB'")
    notebook.guarded(GROWING, "--snapshot-every 1")
    assert len(in_trash()) > by_child > 0
    assert not any(in_trash())


def test_nothing_is_made_under_a_drive_that_is_not_mounted(start, tmp_path):
    notebook = start()
    notebook.ok("%config ColabGuard.directory = 'drive/MyDrive/runs'\nstate = 0")
    assert "Drive is not mounted" in notebook.run("%guard restore").traceback
    output = notebook.guarded(GROWING + SEGFAULT, "--snapshot-every 2")
    assert "Drive is not mounted" in output.stderr
    notebook.ok("%guard restore")
    assert notebook.value("state") == 6
    assert "Drive is not mounted" in notebook.run("%guard repro drive/MyDrive/repro").traceback
    assert not (tmp_path / "drive").exists()

    (tmp_path / "drive" / "MyDrive").mkdir(parents=True)
    unmounting = "import os\nos.rename('drive', 'unmounted')\n"
    assert "could not be written" in notebook.guarded(unmounting + GROWING, "--snapshot-every 2").stderr
    assert not (tmp_path / "drive").exists()


# Simulated: while the file "stalled" exists, the notebook's process hangs on all that lies in "runs".
STALLING = """
import os, re, sys, time
on_drive = re.escape(os.path.abspath('runs')) + '|current-run'
def stall(event, arguments):
    if event in ("open", "os.scandir", "os.mkdir") and re.search(on_drive, str(arguments[0])):
        while os.path.exists("stalled"):
            time.sleep(0.05)
sys.addaudithook(stall)
"""


@pytest.mark.parametrize("flags", ["--timeout 3", ""])
def test_a_stalled_drive_pauses_neither_a_limit_nor_an_interrupt(start, flags):
    notebook = start()
    notebook.ok(STALLING)
    output = notebook.guarded(
        "open('stalled', 'w').close()\ntime.sleep(2)\nprint('ready')\ntime.sleep(999)",
        flags,
        on=None if flags else notebook.when("ready", notebook.interrupt),
    )
    assert notebook.report()["kind"] == ("hang" if flags else "interrupted")
    assert "the disk does not answer" in output.text
    assert notebook.guarded("print(1)").stdout == "1\n"
    notebook.ok("""
        import threading
        os.unlink("stalled")
        for thread in threading.enumerate():
            if thread.name == "colabguard disk": thread.join()
        """)
    assert len(notebook.ok("%guard runs").stdout.splitlines()) == 2
