"""What is deleted from the folder of runs."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from colabguard.rundir.runs import Owner
from colabguard.supervisor.history import retention
from colabguard.supervisor.history.ownership import Provenance
from colabguard.supervisor.history.retention import Limits, StoredCheckpoint, StoredRun, to_delete


def runs(*kinds):
    return [StoredRun(Path(str(at)), has_finished, size) for at, (has_finished, size) in enumerate(kinds)]


def checkpoints(*kinds):
    return [
        StoredCheckpoint(
            Path(str(at)), Provenance(Owner("machine", at, 0.0), name, "/content"), size, size > 0
        )
        for at, (name, size) in enumerate(kinds)
    ]


def deleted(*arguments, **keywords):
    return [(int(each.folder.name), each.what) for each in to_delete(*arguments, **keywords)]


def test_a_finished_run_does_not_displace_an_older_failure():
    assert deleted(Limits(10), runs((True, 6), (False, 6))) == [(0, "snapshots")]


def test_the_current_or_the_last_failure_keeps_a_snapshot_over_the_limit():
    stored = runs((False, 0), (False, 20), (False, 20))
    assert deleted(Limits(10), stored) == [(1, "snapshots"), (2, "snapshots")]
    assert deleted(Limits(10, keeps_last_failure=True), stored) == [(2, "snapshots")]
    assert deleted(Limits(10, current_run=Path("2")), stored) == [(1, "snapshots")]


def test_an_old_finished_run_with_a_snapshot_outlasts_later_ones_without():
    stored = runs(*[(True, 0)] * retention.MOST_FINISHED_RUNS, (True, 1))
    assert deleted(Limits(10), stored) == [(retention.MOST_FINISHED_RUNS - 1, "run")]


def test_a_notebooks_last_checkpoint_goes_last():
    stored = checkpoints(("a", 4), ("a", 4), ("b", 4), ("b", 0))
    assert deleted(Limits(12), checkpoints=stored, used=12) == [(3, "checkpoint")]
    assert deleted(Limits(8), checkpoints=stored, used=12)[1:] == [(1, "checkpoint")]
    assert deleted(Limits(4), checkpoints=stored, used=12)[1:] == [(1, "checkpoint"), (2, "only checkpoint")]


def test_a_notebook_keeps_three_checkpoints():
    assert deleted(Limits(100), checkpoints=checkpoints(*[("a", 1)] * 4), used=4) == [(3, "checkpoint")]


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 9)), max_size=160), st.integers(0, 200))
def test_what_stays_fits_and_then_nothing_more_goes(kinds, limit):
    stored = runs(*kinds)
    gone = dict(deleted(Limits(limit), stored))
    left = [
        (finished, 0 if at in gone else size)
        for at, (finished, size) in enumerate(kinds)
        if gone.get(at) != "run"
    ]
    assert sum(size for _, size in left) <= limit
    assert deleted(Limits(limit), runs(*left)) == []
    if retention.is_within_limits([size for _, size in kinds], limit):
        assert gone == {}
