"""Run each scenario plain, then with its even cells guarded, then its odd ones, and compare."""

import pytest

from tests.differential import assert_guarding_changes_nothing, scenarios


@pytest.mark.parametrize("cells", scenarios("output", "arrays", "python", "torch"))
def test_guarding_changes_nothing(nb, plain, cells):
    assert_guarding_changes_nothing(nb, plain, cells)
