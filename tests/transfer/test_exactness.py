"""What is copied computes what the original would, or the cell is refused, or the loss is named."""

import ast
import pickle
import random

import pytest

from colabguard.compat.set_tables import arrange, layout_of
from tests.cells import SEGFAULT
from tests.supervisor.test_checkpoints import crash

UNREADABLE = {
    "library": "bad = ctypes.CDLL('libc.so.6')",
    "tuple": "class Pair(tuple):\n def __new__(cls, a, b): return tuple.__new__(cls, [a])\nbad = Pair(1, 2)",
    "hash": "class Key:\n    def __hash__(self): return self.n\nbad = Key(); bad.n = 1; bad.peers = {bad}",
    "class": "bad = ctypes.CDLL('libc.so.6')._FuncPtr",
    "module": (
        "made = sys.modules['made'] = types.ModuleType('made'); exec('class Thing: pass', vars(made))\n"
        "bad = made.Thing()"
    ),
}


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_value_that_cannot_be_read_back_costs_only_itself(start, kind, resident):
    notebook = start(resident=resident)
    notebook.ok("import ctypes, os, sys, types; steps, held = [], {'best': 1}")
    cell = f"""{UNREADABLE[kind]}
held['bad'] = bad; held['best'] += 1
for step in range(6):
    if step == 5 and len(steps) > 6: os.abort()
    steps.append(abs(step))
"""
    output = notebook.guarded(cell, "--snapshot-every 2")
    assert (output.error, notebook.value("len(steps), held['best']")) == (None, (6, 2))
    said = output.text + notebook.guarded(cell, "--snapshot-every 2").text
    said += notebook.ok("pass").text
    assert "`bad" in said or "`held" in said, said
    assert notebook.value("len(steps), held['best']") == (6, 2)
    notebook.ok("%guard restore")
    assert notebook.value("len(steps), held['best']") == (10, 3)


def test_a_value_that_the_child_cannot_rebuild_is_refused_by_name(light):
    light.ok(UNREADABLE["tuple"] + "\nconfig = {'pair': bad}")
    output = light.guarded("print(config)")
    assert (output.error, output.stdout) == ("CannotCross", "")
    assert "`config['pair']` could not be rebuilt" in output.traceback


@pytest.mark.parametrize("seed", range(20))
def test_a_copy_of_any_set_gets_its_order_and_still_works(seed):
    draw = random.Random(seed)
    pool = [*range(-2, 90), *map(str, range(90)), *((number, "a") for number in range(20))]
    original = set(draw.sample(pool, draw.randrange(4, 150)))
    original -= set(draw.sample(list(original), 2))
    for kind in (set, frozenset):
        source = original if kind is set else frozenset(original)
        copy = pickle.loads(pickle.dumps(source))
        assert arrange(copy, layout_of(source))
        assert list(copy) == list(source) and all((each in copy) == (each in source) for each in pool)
    copy = set(iter(original))
    assert arrange(copy, layout_of(original))
    for member in draw.sample(pool, 120):
        copy.add(member)
        original.add(member)
    assert list(copy) == list(original)
    original.add(original.pop())
    assert arrange(copy, layout_of(original)) and copy.pop() == original.pop()


def test_a_set_literal_in_a_function_keeps_its_order(light):
    draw = random.Random(0)
    literals = [{f"class {draw.randrange(999)}" for _ in range(10)} for _ in range(20)]
    light.ok(f"def classes(): return [list(each) for each in {literals}], lambda: list({literals[0]})")
    light.ok("%%guarded\nthere = classes()[0], classes()[1]()")
    assert light.value("there == (classes()[0], classes()[1]())")


def test_a_set_of_other_members_is_left_alone():
    other = {1, 2, 4}
    assert not arrange(other, layout_of({1, 2, 3})) and other == {1, 2, 4}


SETS = "labels = {f'class {n}' for n in range(300)} - {'class 7'}; order = list(labels)"
KEPT = "list(labels) == order, list(set(map(str, range(99)))) == digits"


def test_sets_keep_their_order_both_ways(start):
    notebook = start()
    notebook.ok(
        f"import os; os.environ['PYTHONHASHSEED'] = '42'\n{SETS}; digits = list(set(map(str, range(99))))"
    )
    notebook.ok("%guard reset")
    assert notebook.guarded(f"print({KEPT})").stdout == "True True\n"
    notebook.ok(
        "%%guarded\nlabels |= set(digits); order = list(labels); made = set(order); again = list(made)"
    )
    assert notebook.value(f"{KEPT}, list(made) == again") == (True, True, True)
    for command in ("%guard all", SEGFAULT, "%guard off"):
        notebook.run(command)
        assert notebook.value(KEPT) == (True, True)


def test_under_guard_all_every_runtime_has_one_order(start):
    orders = [start(resident=True).value("list(set(map(str, range(99))))") for _ in range(2)]
    assert orders[0] == orders[1]


def test_recover_brings_the_order_of_the_lost_runtime(start):
    first = start()
    first.ok(f"{SETS}; digits = list(set(map(str, range(99))))\n%guard all")
    first.ok("marker = 1")
    first.ok("pass")
    first.kill()
    second = start(resident=True)
    second.ok("%guard recover")
    assert second.value(KEPT) == (True, True)
    assert "the order of `labels` has changed" in second.ok("%guard off").text


@pytest.mark.parametrize("resident", [False, True])
def test_a_snapshot_keeps_the_order_of_a_set(start, resident):
    notebook = start(resident=resident)
    notebook.guarded(
        f"""
        left = set(range(0, 4000, 7))
        left -= set(range(3900))
        order = list(left)
        for step in range(5):
            if step == 3: {SEGFAULT}
        """,
        "--snapshot-every 1",
    )
    notebook.ok("%guard restore")
    assert notebook.value("list(left) == order != list(set(order))")


def test_a_nan_is_still_the_librarys_own(start):
    notebook = start()
    notebook.ok("import math, numpy as np; rows = ['a', np.nan, {'x': math.nan}, float('nan')]")
    check = "rows[1] is np.nan, rows[2]['x'] is math.nan, rows[3] is np.nan, gap is np.nan"
    printed = notebook.guarded(f"gap = np.nan; rows.append(1); print([{check}])").stdout
    assert tuple(ast.literal_eval(printed)) == notebook.value(check) == (True, True, False, True)
    notebook.ok("%guard all")
    crash(notebook)
    assert notebook.value(check) == (True, True, False, True)


@pytest.mark.parametrize(
    "starting",
    [
        "threading.Thread(target=work).start()",
        "threading.Thread(target=work, daemon=True).start()",
        "threading.Timer(0.2, work).start()",
        "threading.Timer(0.2, results.extend, [range(3)]).start()",
        "pool = concurrent.futures.ThreadPoolExecutor(1); pool.submit(work);",
    ],
)
def test_what_a_thread_adds_comes_back(light, starting):
    light.ok("""
        import concurrent.futures, threading, time
        results = []
        def work():
            for number in range(3): time.sleep(0.1); results.append(number)
    """)
    light.guarded(starting)
    assert light.value("results") == [0, 1, 2]


def test_stop_ends_the_wait_for_a_thread_and_keeps_the_results(start):
    notebook = start()
    cell = "import signal, threading\nbest = 3; threading.Thread(target=lambda: signal.pause()).start()"
    output = notebook.guarded(cell, on=notebook.when("waiting for", notebook.interrupt))
    assert (notebook.value("best"), "still runs in the child" in output.text) == (3, True)


def test_the_wait_for_a_thread_counts_against_no_limit(light):
    light.ok("import threading, time; results = []")
    cell = "threading.Thread(target=lambda: (time.sleep(2), results.append(1))).start()"
    assert light.guarded(cell, "--step-timeout 0.7").error is None
    assert light.value("results") == [1]


def test_work_for_a_pool_that_stayed_behind_comes_back(start):
    notebook = start()
    notebook.ok("import concurrent.futures, time; results = []")
    notebook.guarded("pool = concurrent.futures.ThreadPoolExecutor(1); pool.submit(abs, 1).result();")
    notebook.guarded("pool.submit(lambda: (time.sleep(0.3), results.append(1)));")
    assert notebook.value("results") == [1]


def test_an_endless_thread_does_not_hold_the_cell_for_ever(start):
    cell = """
        import threading, time
        def watch():
            while True: time.sleep(1)
        threading.Thread(target=watch).start()
    """
    assert "still runs in the child" in start().guarded(cell).text


@pytest.mark.parametrize(
    "make",
    [
        "import argparse; args = argparse.Namespace(lr=1)",
        "import types; args = types.SimpleNamespace(lr=1)",
        "class Args:\n    def __getstate__(self): return dict(vars(self))\nargs = Args()",
    ],
)
def test_vars_is_still_the_objects_own_dictionary_after_a_crash(whole_light, make):
    whole_light.ok(make)
    whole_light.ok("config = vars(args)")
    crash(whole_light)
    assert whole_light.value("config is vars(args)")


@pytest.mark.backends
def test_the_configuration_of_jax_crosses_both_ways(start):
    notebook = start()
    notebook.ok(
        "%%guarded\nimport jax; jax.config.update('jax_enable_x64', True); small = jax.numpy.array(1e-10)"
    )
    notebook.ok("plain = small + 1 - 1; jax.config.update('jax_default_matmul_precision', 'highest')")
    notebook.ok("%%guarded\nguarded = small + 1 - 1; precision = jax.config.jax_default_matmul_precision")
    state = "str(guarded.dtype), float(guarded) == float(plain) > 0, precision"
    assert notebook.value(state) == ("float64", True, "highest")
    notebook.ok("%guard all")
    assert notebook.value("float(small + 1 - 1) == float(plain)")


def test_a_global_hook_is_never_left_out_in_silence(start):
    notebook = start(torch=True)
    register = "handle = torch.nn.modules.module.register_module_forward_hook(double)"
    notebook.ok(f"import torch\ndef double(module, inputs, output): return 2 * output\n{register}")
    assert "global hook `double` cannot cross" in notebook.guarded("pass").traceback
    notebook.ok("handle.remove()")
    assert "`double` runs in guarded cells only" in notebook.guarded(register).text


@pytest.mark.parametrize("size", [None, 4])
def test_a_cache_of_objects_that_stays_behind_is_named(light, size):
    light.ok(f"import functools\n@functools.lru_cache({size})\ndef get(kind): return kind()\nget(int)")
    assert light.guarded("get(int)").stderr == ""
    light.ok("get(list)")
    assert "`get` has an empty cache" in light.guarded("get(list)").text
