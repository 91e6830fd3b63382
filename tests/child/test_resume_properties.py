"""Generated loops that fail at a random step. Resumed, each ends bit-identical, or is refused by name."""

import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cells import WEIGHTS

SETUP = """
import itertools, os, random, numpy as np, torch, torch.nn as nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm
torch.manual_seed(0); np.random.seed(0); random.seed(0); torch.set_num_threads(1)
X = torch.randn(24, 3)
class Noisy(TensorDataset):
    def __getitem__(self, i): return (X[i] + torch.randn(3) * random.random(),)
def batches(size):
    for rows in np.random.permutation(24).reshape(-1, size): yield (X[rows],)
def trip(history):
    if len(history) == {at} and os.path.exists("armed"):
        os.remove("armed")
        {fault}
"""
MAKE = """
model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))
opt, history = torch.optim.{optimizer}, []
sched = torch.optim.lr_scheduler.{scheduler}
loader = DataLoader({data}, 4, shuffle=True, num_workers={workers})
"""
STEP = """
trip(history)
loss = model(x).square().mean()
loss.backward()
history.append(loss.item())
if len(history) % {accumulation} == 0:
    opt.step(); opt.zero_grad(); sched.step()
"""
# Each makes six passes. The last is the one that must be refused.
INNER = [
    "for (x,) in loader:",
    "for i, (x,) in enumerate(tqdm(loader, disable=True)):",
    "bar = tqdm(enumerate(loader), disable=True)\nfor i, (x,) in bar:",
    "for (x,), other in zip(loader, loader):",
    "for (x,) in DataLoader(TensorDataset(X), 4, shuffle=True):",
    "for (x,) in batches(4):",
    "for x in X[torch.randperm(24)].split(4):",
    "for (x,) in itertools.islice(itertools.cycle(loader), 2, 8):",
    "for i in range(len(history), len(history) + 6):\n    x = X[torch.randint(24, (4,))]",
    "i = 0\nwhile i < 6:\n    i += 1; x = X[random.sample(range(24), 4)]",
    "it = iter(loader)\nfor i in range(6):\n    (x,) = next(it)",
]
OUTER = ["for epoch in range(2):", "while len(history) < 12:", "for epoch in [0, 1][len(history) // 6 :]:"]
PARTS = "model, opt, sched, loader, history"
PLACES = [
    "{make}\n{outer}\n{inner1}",
    "def train():\n{make1}\n    {outer}\n{inner2}\n    return model, history\nmodel, history = train()",
    f"def one({PARTS}):\n{{inner1}}\n    return len(history)\n{{make}}\n{{outer}}\n    count = one({PARTS})",
    f"class Job:\n  def one(self, {PARTS}):\n{{inner1}}\n  def fit(self):\n{{make1}}\n    "
    f"{{outer}}\n        self.one({PARTS})\n"
    "    return model, history\nmodel, history = Job().fit()",
]


@st.composite
def cells(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    make = MAKE.format(
        optimizer=one_of("Adam(model.parameters())", "SGD(model.parameters(), 0.1, 0.9)"),
        scheduler=one_of(
            "StepLR(opt, 2)", "OneCycleLR(opt, 0.1, 20)", "LambdaLR(opt, lambda _: 1 / (1 + len(history)))"
        ),
        data=one_of("TensorDataset(X)", "Noisy(X)"),
        workers=one_of(0, 0, 2),
    )
    inner = one_of(*INNER) + textwrap.indent(STEP.format(accumulation=one_of(1, 2, 3)), "    ")
    indented = {
        f"{name}{n}": textwrap.indent(text, "    " * n)
        for name, text in (("make", make), ("inner", inner))
        for n in (1, 2)
    }
    return one_of(*PLACES).format(make=make, outer=one_of(*OUTER), **indented)


@pytest.mark.parametrize("mode", ["nb", "whole"])
@pytest.mark.parametrize(
    "fault, examples",
    [
        ("raise ValueError", 6),
        ("os.kill(os.getpid(), 9)", 1),
        pytest.param("os.abort()", 40, marks=pytest.mark.soak),
        pytest.param("raise KeyboardInterrupt", 150, marks=pytest.mark.soak),
    ],
)
@pytest.mark.timeout(900)
def test_a_resumed_loop_ends_bit_identical_or_is_refused(request, plain, mode, fault, examples):
    notebook, state = (
        request.getfixturevalue(mode),
        f"{WEIGHTS}, history, torch.rand(1).item(), np.random.rand()",
    )

    @settings(max_examples=examples, phases=["generate"])
    @given(cells(), st.integers(7, 11), st.integers(1, 2))
    def check(cell, at, every):
        setup = "%reset -f" + SETUP.format(at=at, fault=fault)
        notebook.ok(setup)
        (notebook.folder / "armed").touch()
        assert notebook.guarded(cell, f"--snapshot-every {every}").error
        output = notebook.guarded(cell, f"--resume {notebook.report()['run']}")
        if "next(it)" in cell and output.error:
            assert "`it`" in output.traceback, output.text
            return
        assert (output.error, output.stderr) == (None, ""), output.text
        plain.ok(setup + cell)
        assert notebook.value(state) == plain.value(state)

    check()
