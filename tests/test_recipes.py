"""The advice of docs/recipes.md that no other test follows from end to end."""

import re

import pytest

from tests.cells import SETUP, WEIGHTS, loop


@pytest.mark.parametrize("mode", ["nb", "whole"])
def test_a_learning_rate_set_above_the_loop_holds_after_resuming(request, plain, mode):
    notebook, lower = request.getfixturevalue(mode), 'opt.param_groups[0]["lr"] = 1e-4'
    notebook.ok(SETUP)
    assert notebook.guarded(loop("assert step < 4"), "--snapshot-every 1").error == "AssertionError"
    output = notebook.guarded(lower + loop(), "--resume")
    assert output.error is None, output.text
    plain.ok(SETUP + loop(f"if step == 4: {lower}"))
    assert notebook.value(WEIGHTS) == plain.value(WEIGHTS), output.text


def test_training_goes_on_after_a_lost_runtime_without_any_set_up_cell(start, plain):
    cell = loop("if step == 4 and os.path.exists('armed'): print('waiting'); signal.pause()")
    first = start(torch=True, resident=True)
    first.ok(SETUP)
    (first.folder / "armed").touch()
    first.guarded(cell, "--snapshot-every 1", on=lambda output, _: "waiting" in output.stdout)
    first.kill()
    (first.folder / "armed").unlink()

    second = start(torch=True, resident=True)
    if (recovered := second.run("%guard recover")).error:
        second.ok(re.findall(r"%guard recover \d\S+", recovered.traceback)[0])
    output = second.guarded(cell, "--resume")
    assert (output.error, "step 3 " in output.stdout) == (None, False), output.text
    plain.ok(SETUP + cell)
    assert second.value(WEIGHTS) == plain.value(WEIGHTS)
