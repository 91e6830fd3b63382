"""Healthy work is not stopped or held up by what happens around it."""

import os
import time

import pytest


@pytest.mark.parametrize("notebook_too", [True, False])
def test_time_spent_suspended_counts_against_no_limit(light, notebook_too):
    def suspend():
        processes = [light.process] * notebook_too + light.family()
        for process in processes:
            process.suspend()
        time.sleep(4)  # longer than the limits
        for process in processes:
            process.resume()

    output = light.guarded(
        "import time\nprint('ready')\nany(time.sleep(0.05) for _ in range(20))",
        "--timeout 3 --step-timeout 3",
        on=light.when("ready", suspend),
    )
    assert output.error is None, output.text


def test_a_suspended_child_is_named_and_can_be_interrupted(light):
    output = light.guarded(
        "import signal\nsignal.raise_signal(signal.SIGSTOP)\nsignal.pause()",
        on=light.when("is suspended", light.interrupt),
    )
    assert output.error == "KeyboardInterrupt"


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("raise RuntimeError('a broken install')", "a broken install"),
        ("raise SystemExit('a broken install')", "SystemExit"),
        ("import os; os.abort()", "SIGABRT"),
    ],
)
def test_a_torch_that_fails_to_import_costs_only_the_cells_that_need_it(start, tmp_path, fault, said):
    (broken := tmp_path / "broken").mkdir()
    (broken / "torch.py").write_text(fault)
    path = os.pathsep.join(filter(None, [str(broken), os.environ.get("PYTHONPATH")]))
    notebook = start(env={"PYTHONPATH": path})
    assert notebook.guarded("print(1)").stdout == "1\n"
    assert "loading torch failed" in notebook.ok("%guard status").stdout
    assert said in notebook.guarded("import torch").text
    assert notebook.guarded("print(2)").stdout == "2\n"


def test_an_interrupt_while_the_progress_thread_starts_leaks_no_thread(light):
    light.ok("""
        import threading
        real = threading.Thread.start
        def start(thread):
            real(thread)
            if thread.name == "colabguard progress":
                threading.Thread.start = real
                raise KeyboardInterrupt
        threading.Thread.start = start
        """)
    assert light.guarded("pass").error == "KeyboardInterrupt"
    assert "colabguard progress" not in light.value("[thread.name for thread in threading.enumerate()]")


def test_launches_do_not_block_on_several_simulated_gpus_unless_asked_to(start):
    notebook = start(torch=True, env={"CUDA_VISIBLE_DEVICES": "0,1"})
    code = "import os; print(os.environ['CUDA_LAUNCH_BLOCKING'])"
    assert notebook.guarded(code).stdout == "0\n"
    assert "CUDA_LAUNCH_BLOCKING=0" in notebook.ok("%guard status").stdout
    assert notebook.guarded(code, "--blocking").stdout == "1\n"
