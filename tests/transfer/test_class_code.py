"""A class with other code in the child is refused. The library that patches it is a stand-in."""

import pytest

from tests.folders import INSTALLED


@pytest.mark.parametrize("patch", ["replace", "override", "wrap"])
@pytest.mark.parametrize("installed", [True, False])
def test_a_class_that_was_patched_in_the_notebook_is_refused(start, tmp_path, patch, installed):
    (tmp_path / "speedup.py").write_text((INSTALLED / "speedup.py").read_text())
    notebook = start()
    notebook.ok(f"import sys\nsys.path.insert(0, {str(INSTALLED if installed else tmp_path)!r})")
    notebook.ok("import speedup\nmodel = speedup.Tuned()")
    assert notebook.guarded("print(model.forward(1))").stdout == "2\n"
    notebook.ok(f"speedup.{patch}()")
    output = notebook.guarded("print(model.forward(1))")
    assert (output.error, output.stdout) == ("CannotCross", "")
    assert ".forward` has other code" in output.traceback
    assert "speedup.py" in output.traceback
    assert notebook.guarded("print('unrelated')").stdout == "unrelated\n"


def test_a_patch_that_a_guarded_cell_made_is_named(start):
    notebook = start()
    notebook.ok(f"import sys\nsys.path.insert(0, {str(INSTALLED)!r})")
    output = notebook.guarded("import speedup\nspeedup.replace()\nmodel = speedup.Tuned()")
    assert "`Model.forward` has other code" in output.stderr
    assert notebook.guarded("model.forward(1)").error == "CannotCross"
    notebook.ok("%guard reset")
    assert notebook.guarded("model.forward(1)").result == "2"


def test_an_edited_module_is_not_refused(start, tmp_path):
    (module := tmp_path / "mine.py").write_text("class Net:\n    def forward(self): return 1\n")
    notebook = start()
    notebook.ok("import mine\nnet = mine.Net()")
    module.write_text("def other(self): return 22\nclass Net:\n    forward = other\n")
    output = notebook.guarded("print(net.forward())")
    assert (output.error, output.stdout) == (None, "22\n")
    assert "was edited" in output.stderr
    assert "other code" not in output.stderr


def test_torchs_own_lazy_patches_and_the_users_are_not_refused(start):
    notebook = start(torch=True)
    notebook.ok("""
        import torch
        model = torch.nn.Linear(2, 1)
        optimizers = [cls(model.parameters()) for cls in (torch.optim.Adagrad, torch.optim.RMSprop)]
        scaler, compiled = torch.amp.GradScaler("cpu"), torch.compile(model, backend="eager")
        compiled(torch.ones(2))
        torch.nn.Linear.extra_repr = lambda self: "mine"
        """)
    for _ in range(2):
        output = notebook.guarded(
            "scaler.scale(compiled(torch.ones(2))).backward()\nscaler.step(optimizers[0]); scaler.update()\n"
            "adam = torch.optim.Adam(model.parameters()); print(model)"
        )
        assert (output.error, output.stdout, output.stderr) == (None, "Linear(mine)\n", ""), output.text


def test_resume_refuses_to_go_on_without_a_patch_that_its_cell_had_made(start):
    notebook = start(torch=True)
    notebook.ok(f"import sys\nsys.path.insert(0, {str(INSTALLED)!r})\nimport os, speedup, torch")
    cell = """
        speedup.replace(torch.nn.Identity)
        model = torch.nn.Identity()
        for i in range(6):
            if i == 4: {}
            model(i)
        """
    notebook.guarded(cell.format("os.abort()"), "--snapshot-every 2")
    output = notebook.guarded(cell.format("pass"), "--resume")
    assert (output.error, "a patched `Identity.forward`" in output.traceback) == ("GuardError", True), (
        output.text
    )
