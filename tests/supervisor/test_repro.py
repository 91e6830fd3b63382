import signal
import subprocess
import sys

from tests.cells import SEGFAULT, SETUP, loop


def run_alone(folder):
    """Where colabguard cannot be imported."""
    code = "import runpy, sys; sys.modules['colabguard'] = None; runpy.run_path('repro.py')"
    return subprocess.run(
        [sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=100
    )


def test_a_crash_in_backward_is_traced_to_its_forward_line_and_cut_to_one_op(nb, tmp_path):
    nb.ok(SETUP + "labels[5] = 0\nprivate = 'unrelated'")
    nb.guarded(loop("spread = F.pdist(model(x)[y == 1]).sum()", "spread + model(x).mean()"))
    said = nb.ok(f"%guard repro {tmp_path}").stdout
    assert nb.report()["origin"]["line"] == 3
    assert "It reproduces" in said
    assert "float32[0, 5]" in said
    script = (tmp_path / "repro.py").read_text()
    assert len(script.splitlines()) < 30
    assert run_alone(tmp_path).returncode == -signal.SIGSEGV
    assert all(
        word in (tmp_path / "report.md").read_text() for word in ("SIGSEGV", "f32[0, 5]", "torch 2.", script)
    )
    assert "is not overwritten" in nb.run(f"%guard repro {tmp_path}").traceback
    assert "is not a program" in nb.run("%guard repro --python /no/python").traceback


def test_an_exception_under_another_interpreter(nb, tmp_path, python_without_torch):
    nb.ok(SETUP + "labels[6, 11] = 5")
    nb.guarded(loop())
    said = nb.ok(f"%guard repro '{tmp_path}/a folder' --python {python_without_torch}").stdout
    assert "one call of torch.nn.functional.cross_entropy" in said
    assert "does not fail in the same way" in said
    assert "No module named 'torch'" in said
    assert (tmp_path / "a folder" / "inputs.pt").stat().st_size < 4000


def test_a_failure_outside_any_op_takes_the_step_and_no_secret(nb, tmp_path):
    nb.ok(
        SETUP + "api_key = 'not-for-the-forum'\ndef check(step):\n    if step == 3 and api_key: os._exit(7)"
    )
    nb.guarded(loop("check(step)"))
    said = nb.ok(f"%guard repro {tmp_path}").stdout
    assert "the failing pass of the loop" in said
    assert "exited with code 7" in said
    assert not any(b"not-for-the-forum" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_module_call_takes_its_class_and_hooks_along(nb, tmp_path):
    nb.ok(
        SETUP + "from torch.nn import Linear\nclass Net(Linear): pass\nmodel = Net(8, 5)\n"
        "def hook(module, inputs):\n    ctypes.string_at(0)\nmodel.register_forward_pre_hook(hook);"
    )
    nb.guarded("model(X[0])")
    said = nb.ok(f"%guard repro {tmp_path}").stdout
    assert "one call of Net" in said
    assert "It reproduces" in said


def test_a_failure_that_does_not_happen_again(light):
    light.guarded(f"import os\nif not os.path.exists('once'):\n    open('once', 'w').close(); {SEGFAULT}")
    assert "did not happen again" in light.ok("%guard why").text
    assert light.report()["origin"] is None


def test_a_failure_that_comes_at_another_step(light):
    light.guarded(
        "import os\nlast = 2 if os.path.exists('seen-once') else 4\nopen('seen-once', 'w').close()\n"
        f"for i in range(9):\n    if i == last: {SEGFAULT}"
    )
    assert "failed in the same way, from the start of the cell, but in step 2" in light.ok("%guard why").text


def test_a_script_that_reads_the_users_files(nb, tmp_path):
    (nb.folder / "size.txt").write_text("0")
    nb.guarded("import os\nif open('size.txt').read() == '0': os.abort()")
    said = nb.ok(f"%guard repro {tmp_path}").stdout
    assert "It reproduces" in said
    assert "run it from the notebook's folder" in said
