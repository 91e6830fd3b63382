"""What guarding costs a training cell, in both modes, in wall time and in CPU time."""

import contextlib
import math
import textwrap

from benchmarks import workloads
from benchmarks.measuring import race, show, timed, timed_with_cpu
from tests.driver import Notebook

LONG_CELL = 15  # seconds


def steps_for(seconds, notebook, cell):
    """How many steps make a cell last a little longer than that."""
    notebook.ok(cell.format(steps=2))
    steps = 4
    while (taken := notebook.ok(cell.format(steps=steps)).seconds) < seconds / 5:
        steps *= 3
    return math.ceil(1.1 * steps * seconds / taken)


@contextlib.contextmanager
def _modes(plain, guarded):
    """Each notebook, with what stands above its cells."""
    with Notebook(plain.folder, resident=True) as whole:
        yield {"plain": (plain, ""), "%%guarded": (guarded, "%%guarded\n"), "%guard all": (whole, "")}


def _compare(modes, rounds, title, workload):
    for notebook, _ in modes.values():
        notebook.ok("%reset -f\n" + workloads.COMMON + workload.setup, timeout=900)
    steps = workload.steps or steps_for(LONG_CELL, modes["plain"][0], workload.cell)
    cell = workload.cell.format(steps=steps)
    results = race(
        rounds, **{mode: timed_with_cpu(notebook, magic + cell) for mode, (notebook, magic) in modes.items()}
    )
    plain_wall, plain_cpu = zip(*results.pop("plain"), strict=True)
    show(f"{title}, {steps} steps: plain", plain_wall)
    for mode, pairs in results.items():
        wall, cpu = zip(*pairs, strict=True)
        show(f"  {mode}", wall, plain_wall, most=workload.most)
        show("    CPU time of all its processes", cpu, plain_cpu)


def _group(name, *titles):
    def group(plain, guarded, rounds):
        with _modes(plain, guarded) as modes:
            for title in titles:
                _compare(modes, rounds, title, workloads.TRAINING[title])

    group.__name__ = name
    return group


long_cells = _group("long_cells", "CNN", "transformer")
lora = _group("lora", "LoRA of distilgpt2 with Trainer")
tiny_steps = _group("tiny_steps", "tiny MLP")
many_parameters = _group("many_parameters", "5,000 parameter tensors")


def many_tensors(plain, guarded, rounds):
    """Under `%guard all` a cell's checkpoint comes after it, so the next cell is timed with it."""
    with _modes(plain, guarded) as modes:
        for notebook, _ in modes.values():
            notebook.ok(workloads.COMMON + "import pickle\nrows = [torch.randn(4) for _ in range(100_000)]")
        whole = modes["%guard all"][0]
        contenders = {
            "pickle": timed(plain, "pickle.loads(pickle.dumps(rows, 5));"),
            "%%guarded": timed(guarded, "%%guarded\nlen(rows)"),
            "%guard all": lambda: timed(whole, "len(rows)")() + whole.ok("pass").seconds,
        }
        times = race(rounds, **contenders)
    show("100,000 small tensors: pickle round trip", baseline := times.pop("pickle"))
    for mode, values in times.items():
        show(f"  a cell that reads them, {mode}", values, baseline, most=2)


def rivals(plain, guarded, rounds):
    """The other ways to survive a crash, and to find a NaN."""
    plain.ok(workloads.COMMON + workloads.LOKY)
    for title in ("CNN", "transformer", "tiny MLP"):
        plain.ok(workloads.TRAINING[title].setup)
        cell = workloads.TRAIN.format(steps=steps_for(3, plain, workloads.TRAIN))
        times = race(
            rounds,
            plain=timed(plain, cell),
            loky=timed(plain, f"in_loky({workloads.COMMON + cell!r}, model=model, opt=opt, x=x, y=y)"),
            detect_anomaly=timed(
                plain, "with torch.autograd.detect_anomaly():\n" + textwrap.indent(cell, "  ")
            ),
        )
        show(f"{title}: plain", baseline := times.pop("plain"))
        for rival, values in times.items():
            show(f"  {rival}", values, baseline)
