"""A plain script is watched through its own folder, with no IPython."""

import signal
import subprocess
import sys

import pytest

from colabguard.rundir import scoreboard
from colabguard.rundir.process_dir import ProcessDir, map_file
from colabguard.supervisor.evidence.collect import read_process
from colabguard.supervisor.evidence.sources import Sources

ATTACH = """
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(["IPython", "ipykernel", "jupyter_client", "zmq"]))

from colabguard.rundir.process_dir import ProcessDir
from colabguard.transfer.namespace import Namespace
from colabguard.watch.watcher import Watcher

watcher = Watcher(ProcessDir(Path(sys.argv[1])), lambda event: print(event, flush=True))
"""

TRAIN = """
watcher.attach_on_import()
with watcher.watch_steps(Namespace(globals()), "stop").active():
    import ctypes, torch

    model = torch.nn.Linear({width}, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(20):
        batch = torch.ones(2, {width})
        if step == {failing_step}:
            {fault}
        model(batch).sum().backward()
        optimizer.step()
"""


@pytest.fixture
def run_script(tmp_path):
    def run_script(name, body):
        folder = ProcessDir(tmp_path / name)
        folder.create()
        script = tmp_path / f"{name}.py"
        script.write_text(ATTACH + body)
        with subprocess.Popen(
            [sys.executable, script, folder.path], stdout=subprocess.PIPE, text=True
        ) as process:
            process.events = process.stdout.read()
        return folder, process

    return run_script


def test_each_process_leaves_its_own_evidence(run_script):
    for width, failing_step in ((7, 3), (11, 5)):
        body = TRAIN.format(width=width, failing_step=failing_step, fault="ctypes.string_at(0)")
        folder, process = run_script(f"rank{width}", body)

        left = read_process(folder, process.pid, map_file(folder.ring), Sources())
        assert process.returncode == -signal.SIGSEGV
        assert "ctypes.string_at(0)" in [frame.source for frame in left.stacks.threads[0].frames]
        assert any([2, width] in op.shapes for op in left.recent)
        assert scoreboard.Scoreboard(map_file(folder.board)).words[scoreboard.GOOD_STEPS] == failing_step


def test_a_nan_stops_a_script(run_script):
    _, process = run_script("nan", TRAIN.format(width=3, failing_step=4, fault="batch[0, 0] = torch.nan"))
    assert process.returncode == 1
    assert "WentNonFinite" in process.events and "good_steps=4" in process.events


def test_several_frameworks_see_the_same_steps(run_script):
    body = """
from colabguard.watch.framework import Training, Trainings

class Second(Training):
    def end_step(self, batch):
        print("second framework")
        return None, None

watcher.attach_on_import()
watch = watcher.watch_steps(Namespace(globals()), "stop")
watch.training.add(Second())
with watch.active():
    import torch

    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.0)
    for step in range(3):
        (weight * 5).sum().backward()
        optimizer.step()
print(watch.counter.last.count, watch.counter.last.metrics["loss"])
"""
    _, process = run_script("both", body)
    assert process.events.count("second framework") == 3
    assert process.events.endswith("3 5.0\n")
