"""Reading how much memory is left, from a simulated cgroup."""

from colabguard.supervisor.monitor.memory_limits import is_running_out
from colabguard.supervisor.monitor.state import Room
from colabguard.supervisor.process.machine import MachineMemory

GIB, MIB = 1 << 30, 1 << 20


def simulated_cgroup(root):
    group = root / "var/colab/cgroup/jupyter-children"
    group.mkdir(parents=True)
    (group / "memory.max").write_text(f"{GIB}\n")
    return group


def test_a_reading_that_fails_does_not_lift_the_limit(tmp_path):
    group = simulated_cgroup(tmp_path)
    limits = MachineMemory(tmp_path)
    for usage in (str(GIB - MIB), ""):
        (group / "memory.current").write_text(usage)
        assert limits.room() == Room(MIB, GIB)
    (group / "memory.max").write_text("max\n")
    assert limits.room().limit > GIB


def test_the_survey_is_given_up_only_if_memory_goes_on_shrinking(tmp_path):
    usage = simulated_cgroup(tmp_path) / "memory.current"
    usage.write_text(str(GIB - MIB))
    machine = MachineMemory(tmp_path)
    before = machine.room()
    assert not is_running_out(before, machine.room())
    usage.write_text(str(GIB + 50 * MIB))
    assert is_running_out(before, machine.room())
