"""The cells that are timed: a set-up cell, and the number of steps, for each model."""

COMMON = """
import torch, torch.nn as nn, torch.nn.functional as F
torch.manual_seed(0)
torch.set_num_threads(1)
"""
MODELS = {
    "CNN": (
        """
def block(a, b):
    return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
model = nn.Sequential(block(3, 32), block(32, 64), block(64, 64), nn.Flatten(), nn.Linear(1024, 10))
x, y = torch.randn(48, 3, 32, 32), torch.randint(10, (48,))
""",
        50,
    ),
    "transformer": (
        """
layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 3)
model = nn.Sequential(nn.Embedding(1000, 128), layers, nn.Flatten(), nn.Linear(64 * 128, 10))
x, y = torch.randint(1000, (16, 64)), torch.randint(10, (16,))
""",
        30,
    ),
    "tiny MLP": (
        """
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
x, y = torch.randn(32, 32), torch.randint(10, (32,))
""",
        3000,
    ),
}
OPTIMIZER = "opt = torch.optim.Adam(model.parameters(), lr=1e-5)\n"
TRAIN = """for step in range({steps}):
    loss = F.cross_entropy(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
# loky runs a function of the notebook in a worker that it keeps. The trained model does not come back.
LOKY = """
from loky import get_reusable_executor
def in_loky(code, **variables):
    return get_reusable_executor(1, timeout=3600).submit(exec, code, variables).result()
"""


LARGE_MODEL = """
model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(6)))
x, y = torch.randn(4, 4096), torch.randint(9, (4,))
"""
