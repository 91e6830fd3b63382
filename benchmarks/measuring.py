"""Time contenders in turns, and print the ratios."""

import statistics
import time

MB = 1 << 20


def show(title, values, baseline=None, *, most=None, unit="s"):
    line = f"{title:<50} {statistics.median(values):>8.4g} {unit:<2}"
    if baseline:
        ratios = [value / base for value, base in zip(values, baseline, strict=True)]
        line += f"  {statistics.median(ratios):5.2f} x ({min(ratios):.2f} to {max(ratios):.2f})"
        line += f"  best {min(values) / min(baseline):.2f}"  # noise only ever adds time
        if most:
            line += f"  target {most}: {'met' if statistics.median(ratios) <= most else 'MISSED'}"
    print(line, flush=True)


def race(rounds, **contenders):
    """One round to warm up, then each round in another order."""
    names = list(contenders)
    times = {name: [] for name in names}
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            times[name].append(contenders[name]())
    return {name: values[1:] for name, values in times.items()}


def timed(notebook, cell):
    def run():
        time.sleep(0.3)  # as between two cells of a user: the child finishes tidying up
        return notebook.ok(cell, timeout=900).seconds

    return run


def timed_with_cpu(notebook, cell):
    """Gives the CPU time as well: of the kernel and all under it, with what they tidy up after the cell."""

    def used():
        return sum(sum(process.cpu_times()[:2]) for process in (notebook.process, *notebook.family()))

    def run():
        before = used()
        seconds = notebook.ok(cell, timeout=900).seconds
        time.sleep(0.3)
        notebook.ok("pass", timeout=900)  # waits for a checkpoint
        return seconds, used() - before

    return run
