"""What colabguard costs on this machine's GPU, and whether its `gpu` tests pass: `bash .ci/gpu`."""

import argparse
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.measuring import race, timed
from benchmarks.training import steps_for
from tests import devices
from tests.driver import Notebook
from tests.folders import ROOT

TIME_FOR_ALL, TIME_TO_TIDY = 500, 30  # seconds, which leave a minute for the install
CONTENDERS = {
    "Plain": "",
    "Guarded": "%%guarded --blocking\n",
    "`--no-blocking`": "%%guarded --no-blocking\n",
}
CELL = workloads.TRAIN + "loss.item();"  # which waits for the device


def speed(device, folder, seconds, rounds):
    """A row for each model. Each contender has its own notebook, as a change of flag takes a new child."""
    env = devices.environment(folder / "device", 2048) | {"CUDA_LAUNCH_BLOCKING": "0"}
    models = workloads.FOR_A_GPU if device == "cuda" else workloads.FOR_A_SIMULATED_GPU
    with (
        Notebook(folder, guarded=False, env=env) as plain,
        Notebook(folder, env=env) as blocking,
        Notebook(folder, env=env) as not_blocking,
    ):
        notebooks = dict(zip(CONTENDERS, (plain, blocking, not_blocking), strict=True))
        for title, setup in models.items():
            for notebook in notebooks.values():
                notebook.ok(devices.opening(device) + workloads.COMMON + setup + workloads.TO_DEVICE)
            steps = steps_for(seconds, plain, CELL)
            cells = {
                name: timed(notebooks[name], magic + CELL.format(steps=steps))
                for name, magic in CONTENDERS.items()
            }
            baseline, *others = race(rounds, **cells).values()
            yield [
                title,
                str(steps),
                f"{statistics.median(baseline):.1f} s",
                *(_ratio(each, baseline) for each in others),
            ]


def _ratio(times, baseline):
    ratios = [taken / base for taken, base in zip(times, baseline, strict=True)]
    return f"{statistics.median(ratios):.2f} x ({min(ratios):.2f} to {max(ratios):.2f})"


def run_tests(device, seconds):
    """Returns whether all passed, and what pytest said. It is interrupted if time runs out."""
    chosen = "cuda and not sim" if device == "cuda" else "sim"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "-k", chosen]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as tests:
        try:
            output, _ = tests.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)
            output = tests.communicate()[0].rstrip() + ", when time ran out. `pytest -m gpu` runs them all."
    return tests.returncode == 0, output.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", action="store_true", help="try this command without a GPU")
    parser.add_argument("--seconds", type=float, default=4, help="that a plain cell takes")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not (arguments.simulated or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. On Colab, choose one under Runtime > Change runtime type.")
    device, began = "sim" if arguments.simulated else "cuda", time.monotonic()
    name = (
        "A simulated GPU, whose speed means nothing" if arguments.simulated else torch.cuda.get_device_name()
    )

    print("Timing two models, then running the tests. It takes under 10 minutes.\n", flush=True)
    print(f"{name}; torch {torch.__version__}; Python {sys.version.split()[0]}; {arguments.rounds} rounds.\n")
    print(f"| Model | Steps | {' | '.join(CONTENDERS)} |\n{'|---' * 5}|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for row in speed(device, Path(folder), arguments.seconds, arguments.rounds):
            print(f"| {' | '.join(row)} |", flush=True)
    passed, said = run_tests(device, max(1, TIME_FOR_ALL - TIME_TO_TIDY - (time.monotonic() - began)))
    print(f"\nThe `gpu` tests: {said.splitlines()[-1]}")
    sys.exit(None if passed else f"\n```text\n{said}\n```")


if __name__ == "__main__":
    main()
