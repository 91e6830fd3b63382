"""What cannot cross is named, and costs nothing else."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("made", "kind"),
    [
        ("threading.Lock()", "lock"),
        ("(n for n in [1])", "generator"),
        ("iter([1])", "list_iterator"),
        ("sqlite3.connect(':memory:')", "Connection"),
    ],
)
def test_going_in_is_refused_by_path(light, made, kind):
    light.ok(f"import sqlite3, threading, types\ntrainer = types.SimpleNamespace(parts={{'log': [{made}]}})")
    output = light.guarded("print('ran'); trainer.epoch = 1")
    assert (output.error, output.stdout) == ("CannotCross", "")
    assert f"`trainer.parts['log'][0]` is a {kind}" in output.traceback
    assert light.guarded("print('unrelated')").stdout == "unrelated\n"
    assert light.guarded("trainer = 1").error is None


def test_what_stays_behind_explains_itself_and_lives_on_in_the_child(light):
    output = light.guarded(
        "import threading\nnumbers = (n for n in range(5))\n"
        "state = {'lock': threading.Lock(), 'n': next(numbers)}"
    )
    assert "`numbers` (a generator)" in output.stderr
    assert "`state['lock']`" in output.stderr
    assert light.value("state['n']") == 0
    assert "stayed behind" in light.run("next(numbers)").traceback
    assert light.guarded("with state['lock']: print(next(numbers))").stdout == "1\n"
    light.ok("%guard reset")
    assert light.guarded("next(numbers)").error == "CannotCross"


def test_a_librarys_getstate_costs_neither_the_change_nor_the_data(start, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "lossy.py").write_text(
        "class Drops:\n    def __init__(self): self.rows, self.count = [1], 0\n"
        "    def __getstate__(self): state = dict(vars(self)); del state['rows']; return state\n"
        "class Blanks(Drops):\n    def __getstate__(self): return vars(self) | {'rows': None}\n"
        "class Resets(Blanks):\n    def __setstate__(self, state): self.__dict__ = state | {'rows': []}\n"
    )
    notebook = start()
    notebook.ok(f"import sys; sys.path.append({str(packages)!r})\nfrom lossy import *")
    notebook.ok("things = [Drops(), Blanks(), Resets()]")
    notebook.guarded("for thing in things: thing.count += 1")
    assert notebook.value("list(map(vars, things))") == [{"rows": [1], "count": 1}] * 3


def test_a_graph_does_not_cross(nb):
    nb.ok("import torch\nw = torch.ones(2, requires_grad=True)\nbefore = (w * w).sum()")
    assert "graph cannot cross" in nb.guarded("before.backward()").traceback
    nb.guarded("after = (w * w).sum()\nwith torch.no_grad(): w += 1")
    assert "graph cannot cross" in nb.run("after.backward()").traceback
    assert "modified by an inplace operation" in nb.run("before.backward()").traceback


def test_nesting_past_the_limit_is_refused_quickly(light):
    light.ok("deep = []\nfor _ in range(50_000): deep = [deep]")
    assert (
        "`deep` cannot cross into a guarded cell: it is nested too deeply"
        in light.guarded("len(deep)").traceback
    )
    output = light.guarded("fine = 1\ndeeper = []\nfor _ in range(50_000): deeper = [deeper]")
    assert "`deeper`" in output.stderr
    assert light.value("fine") == 1


def test_a_large_array_that_is_only_read_is_written_once_and_not_copied(light):
    light.ok("import numpy as np, psutil\nbig = np.ones(40_000_000)")
    code = """
        big.sum()
        with open("/proc/self/status") as file: print(next(l for l in file if "RssAnon" in l).split()[1])
        with open("/proc/self/maps") as file: path = next(l for l in file if "/store/" in l).split()[-1]
        import os; print(os.stat(path).st_mtime_ns)
        """
    first, second = (light.guarded(code).stdout.split() for _ in range(2))
    assert int(first[0]) < 200_000  # kB, of 320 MB
    assert first[1] == second[1]
    light.ok("big[5] = 2")
    assert light.guarded("print(big[5])").stdout == "2.0\n"


def test_a_copy_that_cannot_fit_is_refused_with_the_numbers(light):
    light.ok("""
        import numpy as np, shutil
        real = shutil.disk_usage
        shutil.disk_usage = lambda path: real(path)._replace(free=1 << 20)  # simulated
        big = np.arange(1 << 20)
        """)
    output = light.guarded("big.sum()")
    light.ok("shutil.disk_usage = real")
    assert "needs 8.0 MB of disk" in output.traceback
    assert "1.0 MB is free" in output.traceback


def test_a_slow_transfer_shows_progress(light):
    light.ok("""
        import os, time
        class Slow:
            def __reduce__(self):
                while not os.path.exists("seen"): time.sleep(0.01)
                return int, ()
        slow = Slow()
        """)
    output = light.guarded("print(slow)", on=light.when("Sending variables", (light.folder / "seen").touch))
    assert output.stdout == "0\n"


def test_a_file_continues_after_what_a_crashed_cell_wrote(light):
    light.ok("log = open('log', 'w'); log.write('a')")
    light.guarded("log.write('b'); log.flush(); import os; os.abort()")
    assert light.value("log.write('c'), log.close(), open('log').read()")[2] == "abc"


def test_the_file_of_a_deleted_variable_goes_at_once(start):
    notebook = start()
    notebook.ok("import numpy as np\nbig = np.ones(1 << 20)")
    notebook.guarded("big.sum()")
    store = Path(notebook.family()[-1].cmdline()[-2]).with_name("store")
    assert len(list(store.iterdir())) == 1
    notebook.ok("del big")
    assert list(store.iterdir()) == []


@pytest.mark.parametrize("ending", ["pass", "__import__('os').abort()"])
def test_buffers_are_backed_by_their_files_only_while_the_child_needs_the_room(light, ending):
    light.ok("import numpy as np, psutil\nbig = np.arange(20_000_000)\naddress = big.ctypes.data")
    anonymous = (
        f"(int(open('/proc/{light.process.pid}/status').read().split('RssAnon:')[1].split()[0]) >> 10)"
    )
    before = light.value(anonymous)
    output = light.guarded(
        f"big += 1\nwhile {anonymous} > {before} - 100: pass\nprint('freed')\n{ending}", "--timeout 30"
    )
    assert output.stdout == "freed\n"
    first = int(ending == "pass")
    assert light.value(
        f"bool((big == np.arange({first}, {first} + len(big))).all()), big.ctypes.data == address"
    ) == (True, True)
    assert "/store/" not in Path(f"/proc/{light.process.pid}/maps").read_text()


def test_a_long_column_of_text_crosses_whole_and_is_counted(light):
    light.ok("import numpy as np\ntexts = np.array([*map(str, range(120_000)), np.nan, None], dtype=object)")
    assert light.guarded("print(texts[77_777], texts[-2] is np.nan)\ntexts[0] = 'x'").stdout == "77777 True\n"
    assert light.value("texts[[0, 119_999, -1]].tolist(), texts[-2] is np.nan") == (
        ["x", "119999", None],
        True,
    )
    light.ok(
        "from unittest import mock\nfrom colabguard.supervisor.process import machine\n"
        "tight = mock.patch.object(machine.MachineMemory, 'room', lambda _: machine.Room(5 << 20, "
        "1 << 30))\ntight.start()"
    )
    refusal = light.guarded("len(texts)").traceback
    light.ok("tight.stop()")
    assert "of RAM" in refusal
