"""Random object graphs and mutations: across a transfer they must end as they do in one process."""

import random

import numpy as np
import pytest
import torch

from tests.crossing import run_across

CLASSES = """
import collections, numpy as np, torch
class Node:
    def __init__(self): self.held = None
class Slotted:
    __slots__ = ("held",)
    def __init__(self): self.held = None
def put(box, value):
    if isinstance(box, (list, collections.deque)): box.append(value)
    elif isinstance(box, dict): box[len(box)] = value
    elif isinstance(box, set): box.add(len(box))
    elif isinstance(box, (Node, Slotted)): box.held = value
    elif isinstance(box, (np.ndarray, torch.Tensor)): box[::2] += 1
def take(box):
    if isinstance(box, (list, collections.deque)) and box: return box.pop()
    if isinstance(box, dict) and box: return box.pop(next(iter(box)))
    if isinstance(box, (Node, Slotted)): return box.held
    if isinstance(box, tuple): return box[0]
    if isinstance(box, np.ndarray): return torch.from_numpy(box) if len(box) % 2 else box[1:]
    if isinstance(box, torch.Tensor): return box.numpy() if len(box) % 2 else box[1:]
"""
MAKERS = (
    "[]", "{}", "set()", "collections.deque()", "collections.OrderedDict()", "Node()", "Slotted()",
    "({a}, {b})", "np.arange(6.0)", "torch.arange(7.0)", "np.zeros(140_000)", "torch.zeros(270_001)",
    "1.5", "'text'",
)  # fmt: skip
NAMES = "abcdefgh"


def statements(rng, count):
    for _ in range(count):
        a, b, c = rng.choices(NAMES, k=3)
        made = rng.choice(MAKERS).replace("{a}", b).replace("{b}", c)
        yield rng.choices(
            [f"{a} = {made}", f"put({a}, {b})", f"{a} = take({b})", f"{a} = {b}"], [3, 6, 2, 1]
        )[0]


def shape(namespace):
    """Values, and which objects and which memory are shared."""
    numbers, arrays = {}, []

    def visit(value):
        if value is None or isinstance(value, int | float | str):
            return value
        if id(value) in numbers:
            return "again", numbers[id(value)]
        numbers[id(value)] = len(numbers)
        if isinstance(value, np.ndarray | torch.Tensor):
            arrays.append(np.asarray(value))
            content = hash(arrays[-1].tobytes())
        elif isinstance(value, dict):
            content = [(key, visit(item)) for key, item in value.items()]
        elif hasattr(value, "held"):
            content = visit(value.held), type(value) is namespace[type(value).__name__]
        else:
            content = list(map(visit, sorted(value) if isinstance(value, set) else value))
        return type(value).__name__, content

    return [visit(namespace[name]) for name in NAMES], [
        np.may_share_memory(a, b) for a in arrays for b in arrays
    ]


@pytest.mark.parametrize("seed", range(60))
def test_mutations_come_back(seed, tmp_path):
    rng = random.Random(seed)
    setup = "\n".join([CLASSES, *(f"{name} = [None]" for name in NAMES), *statements(rng, 30)])
    direct, crossed = {"__name__": "__main__"}, {"__name__": "__main__"}
    for namespace in (direct, crossed):
        exec(setup, namespace)
    for turn in range(3):
        cell = "\n".join(statements(rng, 10))
        exec(cell, direct)
        (tmp_path / str(turn)).mkdir()
        run_across(crossed, cell, tmp_path / str(turn))
        assert shape(crossed) == shape(direct), cell


def test_only_the_changed_part_of_a_large_buffer_comes_back(tmp_path):
    namespace = {"big": np.zeros(4 << 20), "read": torch.ones(4 << 20)}
    assert run_across(namespace, "big[7] = float(read.sum())", tmp_path) == 1 << 20
    assert namespace["big"][7] == 4 << 20
