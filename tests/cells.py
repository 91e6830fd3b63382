"""Cells that several tests share."""

SETUP = """
import ctypes, os, signal, time
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Linear(8, 5)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
X, labels = torch.randn(10, 16, 8), torch.randint(5, (10, 16))
"""
WEIGHTS = "[t.flatten().tolist() for t in model.state_dict().values()]"
ASSERT = (
    "Loss.cu:250: nll_loss_forward: block: [0,0,0], thread: "
    "[{},0,0] Assertion `t >= 0 && t < n_classes` failed.\n"
)
SEGFAULT = "__import__('ctypes').string_at(0)"


def loop(extra="pass", loss="F.cross_entropy(model(x), y)"):
    """Under %%guarded, `extra` is on line 3, the loss on line 4 and backward on line 6."""
    return f"""
for step, (x, y) in enumerate(zip(X, labels)):
    {extra}
    loss = {loss}
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {{step}} loss {{loss.item():.4f}}")
"""


def names(ops):
    return " ".join(op["name"] for op in ops)


def sources(frames):
    return [frame["source"] for frame in frames]
