"""Under an overlay or a journal, a program sees what it would have, and its changes do not last."""

import os
import subprocess
import sys

import pytest

from colabguard.files import interposer
from colabguard.rundir.journal import undo_left_over
from tests.files import operations


def run(mode, seed, home):
    """Returns what the program saw, with its folder and that of its record."""
    folder, record = home / mode, home / f"{mode}-record"
    operations.fill(folder)
    record.mkdir()
    preloading = interposer.preloading(interposer.build(home), {}) if mode in ("overlay", "journal") else {}
    command = [sys.executable, operations.__file__]
    done = subprocess.run(
        [*command, mode, str(seed), str(record)],
        cwd=folder,
        env=os.environ | preloading,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.stdout, done.stderr
    return done.stdout, folder, record


@pytest.mark.parametrize("seed", range(20))
def test_random_operations_look_real_and_leave_nothing_even_after_a_kill(tmp_path, seed):
    operations.fill(tmp_path / "original")
    before = operations.describe(tmp_path / "original")
    expected, changed, _ = run("plain", seed, tmp_path)
    assert operations.describe(changed) != before
    for mode in ("overlay", "journal", "audit"):
        seen, folder, record = run(mode, seed, tmp_path)
        assert seen == expected, mode
        if mode != "overlay":
            undo_left_over(str(record))
        assert operations.describe(folder) == before, mode
