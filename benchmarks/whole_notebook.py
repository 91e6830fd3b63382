"""What `%guard all` costs. `python -m benchmarks.whole_notebook FILE.ipynb ...` does Run All on notebooks."""

import argparse
import shutil
import tempfile
import threading
import time
from pathlib import Path

import nbformat

from benchmarks import workloads
from benchmarks.measuring import MB, race, show, timed
from colabguard.supervisor.process.probes import memory_of
from tests.differential import seen
from tests.driver import Notebook


def whole_notebook(plain, guarded, rounds):
    guarded.ok("%guard all")
    both = plain, guarded

    def empty_cell(title):
        times = race(3 * rounds, plain=timed(plain, "pass"), guarded=timed(guarded, "pass"))
        show(f"an empty cell{title}: plain", times["plain"])
        show("  under %guard all", times["guarded"], times["plain"], most=5)

    empty_cell("")
    for notebook in both:
        notebook.ok(workloads.COMMON + "big = torch.ones(1 << 29)")
        notebook.ok("pass")
    empty_cell(" beside 2 GiB")

    def read_and_checkpoint():
        return timed(guarded, "big[::4096].sum();")() + guarded.ok("pass").seconds

    before = written_by(guarded)
    times = race(rounds, clone=timed(plain, "big.clone();"), read=read_and_checkpoint)
    show("clone() of a 2 GiB tensor", times["clone"])
    show("  a cell that reads it, with its checkpoint", times["read"], times["clone"], most=0.5)
    show("  written by such a cell", [(written_by(guarded) - before) / (rounds + 1) / MB], unit="MB")

    peaks = []
    for notebook in both:
        notebook.ok("del big")
        with PeakMemory(notebook) as peak:
            notebook.ok(workloads.LARGE_MODEL + workloads.OPTIMIZER)
            for cell in (*[workloads.TRAIN.format(steps=3)] * 2, "del model, opt, loss", "pass"):
                notebook.ok(cell)
        peaks.append(peak.bytes / MB)
    show("peak memory, a 384 MB model with Adam: plain", peaks[:1], unit="MB")
    show("  added under %guard all", [peaks[1] - peaks[0]], unit="MB")
    show("  of which the notebook's own process", [memory_of(guarded.process.pid) / MB], unit="MB")

    times = []
    for notebook in both:
        times.append([notebook.ok(f"v{number} = [{number}]").seconds for number in range(2000)][-100:])
    show("the last 100 of 2,000 cells that bind a list: plain", times[0])
    show("  under %guard all, back to back", times[1], times[0])
    empty_cell(" after those")


def written_by(notebook):
    return sum(process.io_counters().write_chars for process in (notebook.process, *notebook.family()))


class PeakMemory:
    """Of a kernel and all that it started, without file pages."""

    def __init__(self, notebook):
        self._pids = [process.pid for process in (notebook.process, *notebook.family())]
        self.bytes, self._done = 0, threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def _follow(self):
        while not self._done.wait(0.01):
            self.bytes = max(self.bytes, sum(map(memory_of, self._pids)))


def run_all(path, *, resident):
    """Seconds from loading the extension to the last checkpoint, and what each cell showed."""
    cells = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(path.parent, folder, dirs_exist_ok=True)
        with Notebook(Path(folder), guarded=False, env={"PYTHONHASHSEED": "0"}) as notebook:
            began = time.perf_counter()
            setup = "%load_ext colabguard\n%config ColabGuard.directory = 'runs'\n%guard all"
            notebook.ok(setup if resident else "pass")
            shown = [seen(notebook.run(cell, timeout=900)) for cell in (*cells, "pass")]
            return time.perf_counter() - began, dict(enumerate(shown))


def compare(path, rounds):
    """A cell that shows something else in each plain run, such as a time, is not compared."""
    runs = {False: [], True: []}
    for number in range(rounds):
        for resident in (False, True) if number % 2 else (True, False):
            runs[resident].append(run_all(path, resident=resident))
    first = runs[False][0][1]
    steady = [at for at in first if all(shown[at] == first[at] for _, shown in runs[False])]
    differing = {at: shown[at] for _, shown in runs[True] for at in steady if shown[at] != first[at]}
    plain, guarded = ([seconds for seconds, _ in runs[resident]] for resident in (False, True))
    show(f"{path.name[:40]}: plain", plain)
    show("  under %guard all", guarded, plain, most=1.15 if min(plain) >= 30 else None)
    print(f"  {len(steady)} of {len(first)} cells are steady; {len(differing)} of them differ")
    for at, shown in differing.items():
        print(f"    cell {at}\n      plain:   {str(first[at])[:300]}\n      guarded: {str(shown)[:300]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for notebook in arguments.notebooks:
        compare(notebook, arguments.rounds)
