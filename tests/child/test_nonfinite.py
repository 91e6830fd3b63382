import textwrap

import pytest

from tests.cells import SETUP, WEIGHTS, loop

ROOT = "(model(x).square() * gate[step]).sqrt().mean()"


@pytest.mark.parametrize(
    ("setup", "cell", "arrived"),
    [
        ("X[4, 2, 1] = torch.nan", loop(), "batch"),
        ("", loop(loss="(model(x) / (step - 4)).square().mean()"), "forward"),
        ("gate = torch.ones(10); gate[4] = 0", loop(loss=ROOT), "gradient"),
        ("", loop("if step == 4: opt.param_groups[0]['lr'] = float('inf')"), "update"),
    ],
)
def test_it_stops_at_the_step_and_the_weights_stay_healthy(nb, setup, cell, arrived):
    nb.ok(SETUP + setup)
    before = nb.value(WEIGHTS)
    output = nb.guarded(cell, "--snapshot-every 1")
    report = nb.report()
    assert (report["kind"], report["good_steps"], report["cause"]) == (
        "nonfinite",
        4,
        f"nonfinite-{arrived}",
    ), output.text
    assert "`model.weight` became" in output.text
    assert "--nan warn" in output.text
    assert nb.value(WEIGHTS) == before
    assert "step 4" in nb.ok("%guard restore").stdout
    assert nb.value("bool(model.weight.isfinite().all())")


@pytest.mark.parametrize(("policy", "warns"), [("warn", True), ("off", False)])
def test_it_can_be_relaxed(nb, policy, warns):
    nb.ok(SETUP + "X[4, 2, 1] = torch.nan")
    output = nb.guarded(loop(), f"--nan {policy} --snapshot-every 1")
    assert (output.error, output.stderr.count("became NaN in step 4")) == (None, warns)
    assert nb.report()["snapshot"]["count"] == 4


@pytest.mark.parametrize(
    ("setup", "loss"),
    [
        (
            "model.register_buffer('mask', torch.full((5,), -torch.inf).index_fill(0, torch.tensor(0), 0))",
            "(model(x) + model.mask).softmax(1).square().sum()",
        ),
        ("model.register_buffer('best', torch.tensor(torch.inf))", "model(x).sum()"),
        ("side = torch.zeros(1, requires_grad=True)", "model(x).sum() + (side * 0).sqrt().sum()"),
        ("model.big = nn.Parameter(torch.full((9,), 3e38))", "model(x).sum()"),
    ],
)
def test_harmless_values_raise_no_alarm(nb, setup, loss):
    nb.ok(SETUP + setup)
    assert nb.guarded(loop(loss=loss)).error is None


def test_a_benign_nan_from_step_0_does_not_hide_the_harmful_one_at_600(nb):
    nb.ok(SETUP + "side = torch.zeros(1, requires_grad=True)\nkeep = torch.ones(700, 5); keep[600, 3] = 0")
    before = nb.value(WEIGHTS)
    nb.guarded(
        """
        for step in range(700):
            benign = (side * 0).sqrt().sum()
            degree = model(X[0, 0]).sigmoid() * keep[step]
            scale = degree.pow(-0.5)
            loss = scale.masked_fill(scale.isinf(), 0).sum() + benign
            opt.zero_grad(); loss.backward(); opt.step()
        """,
        "--snapshot-every 250",
    )
    assert (nb.report()["good_steps"], nb.report()["origin"]) == (600, None)
    output = nb.ok("%guard why")
    assert nb.report()["origin"]["source"] == "scale = degree.pow(-0.5)"
    assert "degree[3] is 0" in output.text
    assert "from the snapshot of step 500" in output.text
    assert nb.value(WEIGHTS) == before


def test_a_nan_in_the_data_is_placed_where_it_entered_the_model(nb):
    nb.ok(SETUP + "X[4, 2, 1] = torch.nan")
    output = nb.guarded(loop("x = x * 2"), "--why")
    assert nb.report()["origin"]["line"] == 4
    assert "came with the data" in output.text
    assert "x[2, 1] is NaN" in output.text
    assert output.stdout.count("step 0 loss") == 1


def test_the_softmax_of_a_fully_masked_row_is_blamed_and_not_the_mask(nb):
    nb.ok(SETUP + "hide = torch.zeros(10, 16, 5, dtype=torch.bool); hide[:, :, 0] = True; hide[2, 3] = True")
    output = nb.guarded(
        loop(
            "scores = model(x) + torch.zeros(16, 5).masked_fill(hide[step], -torch.inf)",
            "scores.softmax(1).square().sum()",
        ),
        "--why",
    )
    assert nb.report()["origin"]["line"] == 4
    assert "softmax made NaN" in output.text


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        ("model(x).sum() * (float('nan') if step == 3 else 1)", "a Python number that is NaN"),
        ("(model(x).square().sum() * (step != 3)).sqrt()", "its input is 0"),
    ],
)
def test_a_scalar_at_fault_is_named(nb, loss, said):
    nb.ok(SETUP)
    assert said in nb.guarded(loop(loss=loss), "--why").text


BY_HAND = """
w = torch.ones(8, requires_grad=True)
for step in range(9):
    ((X[step] @ w).abs() * (step != 3)).sqrt().mean().backward()
    {}
    colabguard.step()
"""


@pytest.mark.parametrize(
    "cell",
    [
        BY_HAND.format("w.data -= 0.01 * w.grad; w.grad.zero_()"),
        BY_HAND.format("w = (w - 0.01 * w.grad).detach().requires_grad_()"),
        "def fit():" + textwrap.indent(BY_HAND.format("w.data -= w.grad; w.grad = None"), "  ") + "fit()",
    ],
    ids=["in place", "replaced", "local"],
)
def test_a_weight_that_is_updated_by_hand(nb, cell):
    nb.ok(SETUP + "import colabguard")
    assert "`w` became NaN in step 3" in nb.guarded(cell).text
    assert nb.report()["cause"] == "nonfinite-gradient"


def test_a_nan_is_followed_through_a_python_number(nb):
    nb.ok(SETUP + "opt = torch.optim.LBFGS(model.parameters(), max_iter=3)")
    nb.guarded(
        """
        for step in range(5):
            def closure():
                opt.zero_grad()
                loss = (model(X[0]) * (step != 2)).square().sum().sqrt()
                loss.backward()
                return loss
            opt.step(closure)
        """,
        "--why",
    )
    assert nb.report()["origin"]["line"] == 5
