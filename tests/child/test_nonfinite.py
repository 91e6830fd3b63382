import re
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
    output = nb.guarded(cell, "--nan stop --snapshot-every 1")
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


def test_with_the_check_off_no_ruined_snapshot_is_taken(nb):
    nb.ok(SETUP + "X[4, 2, 1] = torch.nan")
    output = nb.guarded(loop(), "--nan off --snapshot-every 1")
    assert output.error is None and "became NaN" not in output.text
    assert nb.report()["snapshot"]["count"] == 4


@pytest.mark.parametrize("mode", ["nb", "whole"])
def test_by_default_the_cell_goes_on_and_why_restore_and_resume_work_from_there(request, mode):
    notebook = request.getfixturevalue(mode)
    notebook.ok(SETUP + "steps, numbers = [], iter(range(3))")
    cell = loop("steps.append(step)", "(model(x).square().sum() * (step != {})).sqrt()")
    assert notebook.guarded(cell.replace("{}", "5"), "--snapshot-every 2").error is None
    report = notebook.report()
    assert (report["kind"], report["good_steps"], notebook.value("len(steps)")) == ("nonfinite", 5, 10)
    assert "its input is 0" in notebook.ok("%guard why").text
    notebook.ok("%guard restore")
    assert notebook.value("len(steps), bool(model.weight.isfinite().all())") == (4, True)
    assert notebook.guarded(cell.replace("{}", "99"), "--resume").error is None
    assert (notebook.report()["kind"], notebook.value("steps")) == ("ok", list(range(10)))


def test_the_live_view_tells_at_once_and_stop_leads_to_the_cause(nb):
    nb.ok(SETUP + "X[4, 2, 1] = torch.nan")
    output = nb.guarded(loop("if step == 6: signal.pause()"), on=nb.when("Press Stop", nb.interrupt))
    live = "".join(
        message["content"]["data"].get("text/plain", "")
        for message in output.messages
        if "display" in message["msg_type"]
    )
    assert "became NaN in step 4" in live and "x[2, 1] is NaN" in live and "%guard why" in live
    assert (output.error, nb.report()["kind"]) == ("KeyboardInterrupt", "nonfinite")
    assert "came with the data" in nb.ok("%guard why").text


def test_a_loop_that_rolls_back_by_itself_gets_one_line(nb):
    nb.ok(SETUP + "import copy; X[4, 2, 1] = torch.nan; good = copy.deepcopy(model.state_dict())")
    output = nb.guarded(loop("if step == 6: model.load_state_dict(good)"))
    assert (output.error, nb.report()["kind"]) == (None, "ok")
    assert output.text.count("were finite again") == 1


def test_a_sweep_keeps_its_finished_results(nb):
    nb.ok(SETUP + "results = []")
    nb.guarded("""
        for rate in (0.01, 1e30):
            model = nn.Linear(8, 5); opt = torch.optim.SGD(model.parameters(), lr=rate)
            for x in X:
                opt.zero_grad(); model(x).square().mean().backward(); opt.step()
            results.append(rate)
    """)
    assert (nb.report()["kind"], nb.value("results")) == ("nonfinite", [0.01, 1e30])


def test_a_later_failure_leads_with_the_nan_that_came_first(nb):
    nb.ok(SETUP + "X[4, 2, 1] = torch.nan")
    nb.guarded(loop("if step == 8: os.abort()"), "--snapshot-every 1")
    report = nb.report()
    assert (report["kind"], report["snapshot"]["count"]) == ("crash", 4)
    assert re.match(r"`model.weight` became NaN in step 4.* Then, in step 8: Crashed", report["headline"])
    assert "came with the data" in nb.ok("%guard why").text


def test_early_stopping_gives_a_keras_model_its_best_weights(nb):
    nb.ok("""
        import keras, numpy as np
        keras.utils.set_random_seed(0); X = np.random.rand(32, 4).astype('float32')
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]); model.compile('sgd', 'mse')
    """)
    nb.ok("""
        %%guarded
        model.fit(X, X, validation_data=(X, X), epochs=40, verbose=0, callbacks=[
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.5 if epoch < 20 else 1e15),
            keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)])
    """)
    assert nb.report()["kind"] == "ok" and nb.value("model.evaluate(X, X, verbose=0)") < 0.1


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
        "--snapshot-every 250 --nan stop",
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


def test_a_sweep_that_keeps_its_diverged_model_still_gets_snapshots(nb):
    nb.ok(SETUP + "models = []")
    cell = """
        for rate in (float('inf'), 0.01):
            models.append(net := torch.nn.Linear(2, 1)); sgd = torch.optim.SGD(net.parameters(), rate)
            for step in range(6):
                sgd.zero_grad(); net(torch.ones(2)).square().sum().backward(); sgd.step()
        raise OSError
    """
    assert nb.guarded(cell, "--snapshot-every 2").error == "OSError"
    nb.ok("%guard restore")
    assert nb.value("rate, step >= 3") == (0.01, True)


def test_weights_that_an_earlier_cell_ruined_are_named(nb):
    nb.ok(SETUP + "next(model.parameters()).data.fill_(torch.nan)")
    cell = "for step in range(30):\n    opt.zero_grad(); model(X[0]).sum().backward(); opt.step()"
    assert "not finite before this cell began" in nb.guarded(cell, "--nan stop").text
