"""Reading how much memory is left, from a simulated cgroup."""

from colabguard.supervisor.limits import Limits, Room
from colabguard.supervisor.memory import MemoryWatch

GIB, MIB = 1 << 30, 1 << 20


def simulated_cgroup(root):
    group = root / "var/colab/cgroup/jupyter-children"
    group.mkdir(parents=True)
    (group / "memory.max").write_text(f"{GIB}\n")
    return group


def test_a_reading_that_fails_does_not_lift_the_limit(tmp_path):
    group = simulated_cgroup(tmp_path)
    limits = Limits(tmp_path)
    for usage in (str(GIB - MIB), ""):
        (group / "memory.current").write_text(usage)
        assert limits.room() == Room(MIB, GIB)
    (group / "memory.max").write_text("max\n")
    assert limits.room().limit > GIB


def test_the_survey_is_given_up_only_if_memory_goes_on_shrinking(tmp_path):
    usage = simulated_cgroup(tmp_path) / "memory.current"
    usage.write_text(str(GIB - MIB))
    runs_out = MemoryWatch(Limits(tmp_path), None).still_runs_out()
    assert not runs_out()
    usage.write_text(str(GIB + 50 * MIB))
    assert runs_out()
