"""Under `%guard all`: callbacks, threads, and commands that could cost the child's variables."""

import os

import pytest

from tests.supervisor.test_checkpoints import checkpoints_in, crash, has_variable

CLICK = {"method": "custom", "content": {"event": "click"}}


def test_a_callbacks_work_outlives_a_crash_and_the_widget_shows_it(start):
    notebook = start(resident=True)
    notebook.ok("""
        import ipywidgets
        clicks, button = [], ipywidgets.Button()
        button.on_click(lambda _: (clicks.append(1), setattr(button, 'description', str(len(clicks)))))
    """)
    model = notebook.value("button.model_id")
    for _ in range(5):
        notebook.tell_widget(model, CLICK)
    crash(notebook, "button.description = 'lost'")
    states = []

    def on(output, message):
        states.append(message["content"].get("data", {}).get("state", {}).get("description"))

    assert notebook.ok("print(len(clicks))", on=on).stdout == "5\n"
    while "5" not in states:
        on(None, notebook.wait_for("comm_msg"))


def test_a_threads_work_gets_into_a_checkpoint_without_any_cell(start):
    notebook = start(resident=True)
    os.mkfifo(notebook.folder / "go")
    notebook.ok("""
        import threading
        def work(): global result; result = open('go').read()
        threading.Thread(target=work).start()
    """)
    notebook.ok("pass")
    (notebook.folder / "go").write_text("0.93")
    while not has_variable(notebook.folder / "runs", "result"):
        notebook.client.kernel_info(reply=True, timeout=30)
    crash(notebook)
    assert notebook.value("result") == "0.93"


def test_a_crash_in_a_callback_gets_a_report(start):
    notebook = start(resident=True)
    notebook.ok("""
        import ctypes, ipywidgets, numpy as np
        button, table = ipywidgets.Button(), np.zeros((2, 3))
        def clicked(_): ctypes.string_at(8, table.size)
        button.on_click(clicked)
    """)
    notebook.tell_widget(notebook.value("button.model_id"), CLICK)
    assert "Crashed with SIGSEGV between cells" in notebook.wait_for("stream")["content"]["text"]
    assert "f64[2, 3]" in notebook.ok("pass").stderr
    report = notebook.report()
    assert (report["kind"], report["phase"], report["stack"][-2]["function"]) == ("crash", "idle", "clicked")
    assert "ctypes.string_at(8, table.size)" in notebook.ok("%guard report").text


def test_files_that_are_gone_or_damaged_are_written_again(start):
    notebook = start(resident=True)
    notebook.ok("import numpy as np; big = np.ones(1 << 22)")
    notebook.ok("pass")
    (stored,) = checkpoints_in(notebook.folder / "runs").store.iterdir()
    stored.unlink()
    notebook.ok("a = 1")
    crash(notebook)
    assert notebook.value("int(big.sum())") == 1 << 22
    notebook.ok("pass")
    stored.write_bytes(bytes(stored.stat().st_size))
    notebook.ok("%guard off")
    assert notebook.value("int(big.sum())") == 1 << 22


@pytest.mark.parametrize(
    "cell",
    [
        "only = (n for n in range(3))",
        "class Only:\n    def __reduce__(self): return int, ('x',)\nonly = Only()",
        "import os\nclass Only:\n    def __reduce__(self): return os.abort, ()\nonly = Only()",
    ],
    ids=["cannot be saved", "cannot be loaded", "kills its loader"],
)
def test_off_names_what_only_the_child_has_and_needs_a_flag(start, cell):
    notebook = start(resident=True)
    notebook.ok(f"{cell}\nrows = [1]")
    before = notebook.value("id(only)")
    refusal = notebook.run("%guard off").traceback
    assert "only" in refusal.lower().split("which only")[0] and "%guard off --force" in refusal
    assert notebook.value("id(only)") == before
    if "abort" not in cell:
        notebook.ok("%guard off --force")
        assert notebook.value("rows") == [1]


def test_running_the_top_cell_again_leaves_the_guard_on(start):
    notebook = start()
    top = f"%reload_ext colabguard\n%config ColabGuard.directory = '{notebook.folder}/runs'\n%guard all"
    for cell in (top, "numbers = (n for n in range(3))", top):
        notebook.ok(cell)
    assert notebook.value("next(numbers)") == 0
    crash(notebook)


@pytest.mark.parametrize(
    ("cell", "named"),
    [
        ("threading.Thread(target=lambda: signal.pause(), name='upload', daemon=True).start()", "`upload`"),
        ("subprocess.Popen(['sleep', '600'])", "`sleep`"),
    ],
)
def test_off_does_not_end_running_work_unasked(start, cell, named):
    notebook = start(resident=True)
    notebook.ok(f"import signal, subprocess, threading\n{cell};")
    assert named in notebook.run("%guard off").traceback
    notebook.ok("%guard off --force")
