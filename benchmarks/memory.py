"""What `%%guarded` costs in memory, on the host and on the simulated device."""

import re

from benchmarks import workloads
from benchmarks.measuring import MB, show
from benchmarks.whole_notebook import PeakMemory
from colabguard.supervisor.process.probes import memory_of
from tests import devices
from tests.driver import Notebook

ON_DEVICE = """
model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False, device=D) for _ in range(12)))
x, y = torch.randn(4, 1024, device=D), torch.randint(9, (4,), device=D)
opt = torch.optim.Adam(model.parameters(), 1e-5, foreach=False)
"""
LORA = """
class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(1024, 1024, device=D).requires_grad_(False)
        self.down = nn.Linear(1024, 8, bias=False, device=D)
        self.up = nn.Linear(8, 1024, bias=False, device=D)
    def forward(self, x):
        return self.base(x) + self.up(self.down(x))
model = nn.Sequential(*(LoRA() for _ in range(12)))
trained = [p for p in model.parameters() if p.requires_grad]
opt, read = torch.optim.Adam(trained, 1e-5), []
"""


def host_memory(plain, guarded, rounds):
    guarded.ok("import pandas as pd")
    guarded.ok("%%guarded\npd.DataFrame();")
    empty = memory_of(guarded.process.pid)
    guarded.ok("df = pd.DataFrame({'s': pd.Series([f'row {i}' for i in range(1_000_000)], dtype=object)})")
    size, before = memory_of(guarded.process.pid) - empty, _held_by(guarded)
    with PeakMemory(guarded) as peak:
        guarded.ok("%%guarded\nn = len(df)")
    show("a frame of a million strings", [size / MB], unit="MB")
    show("  added by reading it", [(peak.bytes - before) / MB], [size / MB], most=2.5, unit="MB")
    guarded.ok("del df")

    peaks = []
    for notebook, magic in ((plain, ""), (guarded, "%%guarded\n")):
        with PeakMemory(notebook) as peak:
            notebook.ok(workloads.COMMON + workloads.LARGE_MODEL + workloads.OPTIMIZER)
            for _ in range(2):
                notebook.ok(magic + workloads.TRAIN.format(steps=3))
        peaks.append([peak.bytes / MB])
    show("peak memory, a 384 MB model with Adam: plain", peaks[0], unit="MB")
    show("  guarded, two cells in a row", peaks[1], peaks[0], most=1.3, unit="MB")


def _held_by(notebook):
    return sum(memory_of(process.pid) for process in (notebook.process, *notebook.family()))


def device_memory(plain, guarded, rounds):
    """The simulated device has no context, so the target for its peak is the plain one."""
    peaks = {}
    for mode, magic in {"plain": "", "%%guarded": "%%guarded\n", "%guard all": "%%guarded\n"}.items():
        env = devices.environment(plain.folder / re.sub(r"\W", "", mode) / "device", 256)
        with Notebook(plain.folder, guarded=bool(magic), resident="all" in mode, env=env) as notebook:
            notebook.ok(devices.opening("sim") + workloads.COMMON + ON_DEVICE)
            seen = []
            for _ in range(2):
                notebook.ok(magic + workloads.TRAIN.format(steps=3))
                seen += [int(notebook.ok(f"{each}print(gpu.take_peak())").stdout) for each in ("", magic)]
            peaks[mode] = [max(seen) / MB]
            show(f"peak device memory, two cells: {mode}", peaks[mode], magic and peaks["plain"], unit="MB")
            if magic:
                notebook.ok(LORA)
                cell = workloads.TRAIN.format(steps=7) + "    read.append(gpu.bytes_to_host())"
                notebook.ok(f"%%guarded --snapshot-every 3\n{cell}")
                # The weights, their gradients and Adam's two moments.
                later, changed = notebook.value("read[6] - read[5], 4 * sum(p.nbytes for p in trained)")
                show("  read by a later snapshot of LoRA", [later / MB], [changed / MB], most=1.2, unit="MB")
