"""`%guard rebuild` makes what a checkpoint could not hold, and changes nothing else."""

import pytest

from tests.supervisor.test_checkpoints import crash, lose

ROWS = "def rows(path): yield from open(path).read().split()"


@pytest.fixture
def notebook(whole_light):
    for name in ("train", "test"):
        (whole_light.folder / f"{name}.txt").write_text(name)
    whole_light.ok(ROWS)
    return whole_light


def run_all(notebook, *cells):
    for cell in cells:
        notebook.ok(cell)


@pytest.mark.parametrize(
    ("setup", "place"),
    [
        ("path = 'train.txt'", "path"),
        ("config = {'path': 'train.txt'}", "config['path']"),
        ("class Config: path = 'train.txt'", "Config.path"),
        ("import os; os.environ['SPLIT'] = 'train.txt'", "os.environ['SPLIT']"),
        ("open('paths.py', 'w').write('PATH = \"train.txt\"')\nimport paths", "paths.PATH"),
    ],
)
def test_a_cell_gets_the_values_that_it_first_read(notebook, setup, place):
    run_all(notebook, setup, f"def split(): return {place}", "train = rows(split())")
    run_all(notebook, f"{place} = 'test.txt'", "test = rows(split())")
    for _ in range(2):
        crash(notebook)
        assert notebook.ok("%guard rebuild").stdout.count("Rerunning") == 2
        assert notebook.value(f"next(train), next(test), {place}") == ("train", "test", "test.txt")


def test_it_draws_the_random_numbers_that_it_first_drew(notebook):
    run_all(notebook, "import random", "order = random.sample(range(99), 9); items = (n for n in order)")
    crash(notebook)
    notebook.ok("%guard rebuild")
    assert notebook.value("list(items) == order")


def test_a_large_value_is_shared_if_unchanged_and_refused_by_name_if_not(notebook):
    run_all(notebook, "import numpy as np; same, other = np.zeros(1 << 20), np.zeros(1 << 20)")
    run_all(
        notebook, "first = (x for x in same)", "second = (x for x in other)", "other += 1; alias = [same]"
    )
    crash(notebook)
    said = notebook.ok("%guard rebuild").stdout
    assert "read `other`" in said and "Still missing: `second`" in said
    notebook.ok("same += 5")
    assert notebook.value("int(next(first))") == 5


def test_cells_from_before_the_guard_and_from_an_earlier_kernel(start):
    first = start()
    for name in ("train", "test"):
        (first.folder / f"{name}.txt").write_text(name)
    run_all(first, ROWS, "path = 'train.txt'", "early = rows(path)", "path = 'test.txt'", "%guard all")
    assert "read `path`" in first.ok("%guard rebuild").stdout
    run_all(first, "late = rows(path)", "path = 'train.txt'")
    lose(first)
    second = start(resident=True)
    run_all(second, "%guard recover", "%guard rebuild")
    assert second.value("next(late)") == "test"


def test_a_second_rebuild_runs_only_the_cells_that_it_lists(notebook):
    run_all(notebook, "train = rows('train.txt')", "print('other'); test = rows('test.txt')")
    crash(notebook)
    run_all(notebook, "%guard rebuild", "del test")
    crash(notebook)
    said = notebook.ok("%guard rebuild").stdout
    assert said.count("Rerunning") == 1 and "other" not in said.replace("Other", "")


def test_existing_files_stay_and_missing_ones_are_made(notebook):
    notebook.ok("log = open('log.txt', 'w')")
    notebook.ok("""
        for name in ('results.txt', 'gone.txt'): open(name, 'w').write('header ')
        log.write('once '); train = rows('train.txt')
    """)
    notebook.ok("import os; open('results.txt', 'a').write('0.93'); os.remove('gone.txt')")
    crash(notebook)
    run_all(notebook, "%guard rebuild", "log.write('end'); log.close()")
    texts = [(notebook.folder / f"{name}.txt").read_text() for name in ("results", "gone", "log")]
    assert texts == ["header 0.93", "header ", "once end"]


@pytest.mark.parametrize("journal_mode", ["delete", "wal"])
@pytest.mark.parametrize("drops", [False, True])
def test_a_database_keeps_its_rows(start, journal_mode, drops):
    notebook = start(resident=True)
    notebook.ok(f"""
        import sqlite3
        db = sqlite3.connect('scores.db'); db.execute('pragma journal_mode = {journal_mode}')
        if {drops}: db.execute('drop table if exists scores')
        db.execute('create table if not exists scores(x)');
    """)
    notebook.ok("db.execute('insert into scores values (1)'); db.commit()")
    crash(notebook)
    assert ("would rewrite `scores.db" in notebook.ok("%guard rebuild").text) == drops
    notebook.ok(f"if {drops}: db = sqlite3.connect('scores.db')")
    notebook.ok("db.execute('insert into scores values (2)'); db.commit()")
    assert notebook.value("sqlite3.connect('scores.db').execute('select x from scores').fetchall()") == [
        (1,),
        (2,),
    ]


@pytest.mark.parametrize("fault", ["1 / 0", "os.abort()", "os.system('true')"])
def test_a_cell_that_fails_is_taken_back_and_stops_no_other(notebook, fault):
    again = notebook.folder / "again"
    run_all(
        notebook,
        "import os; train = rows('train.txt')\n"
        f"if os.path.exists('again'): open('again', 'w').close(); {fault}",
        "test = rows('test.txt')",
    )
    again.write_text("kept")
    crash(notebook)
    said = notebook.ok("%guard rebuild").stdout
    assert "Not rebuilt: `train`" in said and "Still missing: `train`" in said
    assert (notebook.value("next(test)"), again.read_text()) == ("test", "kept")
    if "system" in fault:
        notebook.ok("%guard rebuild --rerun-commands")
        assert notebook.value("next(train)") == "train"


def test_what_has_ended_needs_no_rebuild(notebook):
    notebook.ok("""
        import concurrent.futures as futures, multiprocessing, sqlite3, threading
        with futures.ThreadPoolExecutor() as threads: done = threads.submit(abs, -2)
        with futures.ProcessPoolExecutor(1) as processes, multiprocessing.Pool(1) as pool: pass
        thread = threading.Thread(); thread.start(); thread.join()
        db = sqlite3.connect(':memory:'); db.close()
        words = rows('train.txt'); list(words)
    """)
    assert "Not in the checkpoint" not in crash(notebook)
    assert notebook.value("list(words)") == []
    assert notebook.value("done.result(), thread.is_alive(), threads.shutdown(), db.close()") == (
        2,
        False,
        None,
        None,
    )
    assert "after shutdown" in notebook.run("processes.submit(abs, 1)").traceback


def test_it_does_not_take_back_the_work_of_a_running_thread(notebook):
    notebook.ok("words = rows('train.txt')")
    crash(notebook)
    notebook.ok("""
        import threading
        stop = threading.Event()
        (worker := threading.Thread(target=lambda: stop.wait(), name='labeller')).start()
    """)
    assert "`labeller`" in notebook.run("%guard rebuild").text
    notebook.ok("stop.set(); worker.join()")
    notebook.ok("%guard rebuild")
    assert notebook.value("list(words)") == ["train"]


def test_a_compressed_text_file_is_named_and_costs_no_other_variable(notebook):
    notebook.ok("import gzip\nwith gzip.open('rows.gz', 'wt') as made: made.write('a\\nb')\ndel made")
    notebook.ok("held = {'file': gzip.open('rows.gz', 'rt'), 'best': 3}")
    assert "held['file']" in crash(notebook)
    assert notebook.value("held['best']") == 3
    notebook.ok("%guard rebuild")
    assert notebook.value("held['file'].read()") == "a\nb"
