import json
from pathlib import Path

import pytest

from tests.cells import SEGFAULT, SETUP, WEIGHTS, loop, names, sources


@pytest.fixture(params=["torch", "whole"], ids=["guarded", "all"])
def nb(shared, request):
    yield from shared[request.param].lend(request)


@pytest.fixture(params=["light", "whole_light"], ids=["guarded", "all"])
def light(shared, request):
    yield from shared[request.param].lend(request)


def test_a_segfault_in_backward(nb):
    nb.ok(SETUP + "labels[5] = 0")
    before = nb.value(WEIGHTS)
    output = nb.guarded(loop(loss="F.pdist(model(x)[y == 1]).sum() + model(x).mean()"))
    report = nb.report()
    assert (output.error, len(output.of_type("error"))) == ("CellFailed", 1)
    assert (report["kind"], report["signal"], report["good_steps"]) == ("crash", "SIGSEGV", 5)
    assert report["last_step"]["variables"] == {"step": 4}
    assert (report["stack"][0]["line"], report["stack"][0]["source"]) == (6, "loss.backward()")
    assert report["running"][-1]["name"] == "aten::_pdist_backward"
    assert [0, 5] in report["running"][-1]["shapes"]
    assert report["cause"] == "empty-input"
    assert "pdist" in " ".join(report["native_frames"]), output.text
    assert report["versions"].keys() == {"Python", "torch", "CUDA", "cuDNN", "GPU"}
    assert "step 4 loss" in output.stdout
    assert "f32[0, 5]" in output.shown("text/html")
    assert nb.value("str(__import__('colabguard').last_report())") in output.shown("text/plain")
    assert "colabguard" not in json.dumps(report["stack"])
    assert nb.value(WEIGHTS) == before
    assert nb.guarded("print(6 * 7)").stdout == "42\n"


def test_no_op_is_blamed_when_none_was_running(nb):
    nb.ok(SETUP + "def stop():\n    os._exit(0)")
    nb.guarded(loop("step == 3 and stop()"))
    report = nb.report()
    assert (report["kind"], report["exit_code"], report["running"]) == ("exit", 0, [])
    assert sources(report["stack"]) == ["step == 3 and stop()", "os._exit(0)"]
    assert "aten::" in names(report["recent"])


def test_the_ring_survives_sigkill_and_sees_other_threads(nb):
    nb.ok(SETUP + "model.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL));")
    nb.guarded(
        "import threading\nthread = threading.Thread(target=model, args=(X[0],))\nthread.start()\n"
        "thread.join()"
    )
    report = nb.report()
    assert (report["kind"], report["signal"]) == ("crash", "SIGKILL")
    assert [(op["name"], op["shapes"], op["dtypes"]) for op in report["running"]] == [
        ("Linear", [[16, 8]], ["f32"])
    ]


@pytest.mark.parametrize(
    ("fault", "kind", "signal", "code"),
    [
        (SEGFAULT, "crash", "SIGSEGV", None),
        ("os.abort()", "crash", "SIGABRT", None),
        ("os.kill(os.getpid(), 9)", "crash", "SIGKILL", None),
        ("os.kill(os.getpid(), 15)", "crash", "SIGTERM", None),
        ("os._exit(3)", "exit", None, 3),
        ("libc.exit(0)", "exit", None, 0),
    ],
)
def test_last_words_are_kept(light, fault, kind, signal, code):
    light.ok("import ctypes, os\nkept = [1]")
    output = light.guarded(f"""
        libc = ctypes.PyDLL(None)
        import faulthandler; faulthandler.enable()
        kept.append(2)
        print("unflushed", end="")
        libc.printf(b"from C")
        os.write(2, b"the real error \\xff")
        {fault}
        """)
    report = light.report()
    assert (report["kind"], report["signal"], report["exit_code"]) == (kind, signal, code)
    assert "unflushed" in output.stdout
    assert "from C" in output.stdout
    assert "the real error" in "".join(report["errors"])
    assert (sources(report["stack"]).count(fault), report["other_stacks"]) == (1, [])
    assert light.value("kept") == [1]


@pytest.mark.parametrize("same_cell", [True, False])
def test_stacks_survive_a_library_that_resets_signal_handlers(light, same_cell):
    light.ok(f"import signal\ndef crash():\n    {SEGFAULT}")
    if same_cell:
        light.guarded("if (old := signal.getsignal(11)) is not None: signal.signal(11, old)\ncrash()")
    else:
        light.guarded("signal.signal(11, signal.SIG_DFL)")
        light.guarded("crash()")
    assert SEGFAULT in sources(light.report()["stack"])


HELD_IMPORT_LOCK = "import _imp; _imp.acquire_lock()\n"
UNPAIRED_FORK_HANDLER = "import threading; os.register_at_fork(after_in_child=threading.Lock().release)\n"


@pytest.mark.parametrize("before", ["", HELD_IMPORT_LOCK, UNPAIRED_FORK_HANDLER])
@pytest.mark.parametrize("library", ["PyDLL", "CDLL"], ids=["holding the GIL", "without the GIL"])
def test_describing_a_crash_shows_no_error_of_its_own(light, library, before):
    light.ok("import ctypes, os, numpy as np\nimage = np.zeros((17, 3))")
    output = light.guarded(
        f"{before}def fail(pixels):\n    ctypes.{library}(None).strlen(0 * len(pixels))\nfail(image)"
    )
    assert "pixels f64[17, 3]" in output.text
    assert (output.stderr, light.report()["errors"]) == ("", [])


@pytest.mark.parametrize("meanwhile", ["thread.join()", "while True: pass"])
def test_a_thread_that_crashes_while_another_wants_the_gil_is_described(light, meanwhile):
    light.ok("import ctypes, threading\ndef fail(marker):\n    ctypes.string_at(marker - 4242)")
    cell = f"thread = threading.Thread(target=fail, args=(4242,))\nthread.start()\n{meanwhile}"
    assert "marker = 4242" in light.guarded(cell).text


def test_stop_during_a_native_call_shows_its_variables_and_no_traceback_of_ours(light):
    light.ok("""
        import ctypes, numpy as np
        def wait(pixels):
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            print("waiting"), libc.pthread_mutex_lock(mutex), pixels
        """)
    has_begun = []

    def is_blocked():
        waits = (Path(f"/proc/{process.pid}/wchan").read_text() for process in light.family())
        return has_begun and any("futex" in wait for wait in waits)

    output = light.guarded(
        "wait(np.zeros((17, 3)))",
        on=light.when("waiting", lambda: has_begun.append(True)),
        until=(is_blocked, light.interrupt),
    )
    assert "pixels f64[17, 3]" in output.text
    assert (output.stderr, light.report()["errors"]) == ("", [])


def test_a_stack_overflow_in_c_still_names_the_line(light):
    light.guarded(
        "import sys\nsys.setrecursionlimit(10**7)\ndef f(n):\n    return list(map(f, [n]))\nf(0)",
        "--max-memory 2GB",
    )
    assert sources(light.report()["stack"])[0] == "f(0)"


def test_an_exception_keeps_its_type_and_shows_only_the_users_frames(nb):
    nb.ok(SETUP + "labels[6, 11] = 5")
    output = nb.guarded(loop())
    report = nb.report()
    assert (output.error, report["kind"], report["cause"]) == (
        "IndexError",
        "exception",
        "label-out-of-range",
    )
    assert "y[11] is 5, but there are 5 classes (0 to 4)" in output.text
    assert "----> 4     loss = F.cross_entropy(model(x), y)" in output.traceback
    assert "colabguard" not in output.traceback
    assert "nll_loss" in names(report["running"])
    assert nb.value("step") == 6


def test_an_exception_caught_earlier_does_not_put_the_blame_on_its_op(nb):
    nb.guarded("import torch\ntry:\n    torch.ones(2) @ torch.ones(3)\nexcept RuntimeError:\n    pass\n1 / 0")
    assert nb.report()["running"] == []


def test_an_exception_without_torch_reads_like_a_plain_one(light):
    output = light.guarded("x = 1\n\nraise KeyError('k')")
    assert (output.error, output.displays) == ("KeyError", {})
    assert "----> 4 raise KeyError('k')" in output.traceback


def test_an_exception_that_ipython_cannot_format_is_still_the_cells_own(light):
    output = light.guarded("""
        def break_once(formatter):
            formatter.structured_traceback = lambda *_, **__: vars(formatter).pop("structured_traceback") + 1
        break_once(get_ipython().InteractiveTB)
        done = 5
        raise KeyError("mine")
        """)
    assert (output.reply["ename"], light.value("done")) == ("KeyError", 5)
    assert "KeyError: 'mine'" in (output.traceback or output.stderr)  # IPython 9 has a fallback of its own


def test_secrets_stay_out_of_reports(start):
    notebook = start(env={"SERVICE_TOKEN": "s3cr3t-of-the-env", "PLAIN_SETTING": "some-setting-1234"})
    notebook.guarded(
        """
        import getpass, os
        typed = getpass.getpass("key: ")
        os.write(2, f"{typed} {os.environ['SERVICE_TOKEN']} {os.environ['PLAIN_SETTING']}\\n".encode())
        api_key = "written-in-the-cell"; os.abort()
        """,
        answers=["typed-by-hand"],
    )
    stored = "".join(path.read_text() for path in notebook.folder.glob("runs/*/*.json"))
    for secret in ("s3cr3t-of-the-env", "some-setting-1234", "typed-by-hand", "written-in-the-cell"):
        assert secret not in stored + str(notebook.report())
    assert "os.abort()" in stored
