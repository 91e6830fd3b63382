"""The monitor's decisions, on a clock that the test moves."""

import dataclasses

import pytest

from colabguard.model.cell import Options
from colabguard.model.events import Accepted, Done, Ended, Faulted, ResultsWritten, Running, Warned
from colabguard.model.evidence import Hotspot
from colabguard.model.findings import Ending, Runtime
from colabguard.model.report import Op
from colabguard.model.units import GIB, MIB
from colabguard.supervisor.monitor import time_limits
from colabguard.supervisor.monitor.memory_limits import MemoryLimits
from colabguard.supervisor.monitor.monitor import Inspect, Interrupt, Kill, Monitor, Survey, Thaw
from colabguard.supervisor.monitor.state import MemorySample, Room, RunStage, Sample
from colabguard.supervisor.monitor.time_limits import AwakeClock

TICK = 0.125  # exact in binary


class Cell:
    """A monitor, and a simulated child that does what the test says."""

    def __init__(self, events=(Accepted(), Running(Runtime())), *, spares_child=False, **options):  # noqa: B008
        self.time = 0.0
        self.monitor = Monitor(Options(**options), AwakeClock(lambda: self.time), spares_child=spares_child)
        self.sample, self.actions = Sample(), []
        for event in events:
            self.monitor.on_event(event)

    def run(self, seconds, **per_tick):
        """Returns why the child was killed, or None. Each of `per_tick` is added to that count."""
        for _ in range(int(seconds / TICK)):
            self.time += TICK
            self.set(**{name: getattr(self.sample, name) + more for name, more in per_tick.items()})
            self.actions = self.monitor.on_sample(self.sample)
            if self.actions and isinstance(self.actions[-1], Kill):
                return self.actions[-1].reason
        return None

    def set(self, **fields):
        self.sample = dataclasses.replace(self.sample, **fields)

    def interrupt(self):
        return [
            type(action) for action in self.monitor.on_interrupt(self.sample, self.monitor.interrupts + 1)
        ]

    def grow(self, megabytes, free):
        self.set(memory=MemorySample(megabytes * MIB, Room(free * MIB, 12 * GIB)))
        return self.run(TICK, steps=1)


def test_without_a_limit_nothing_is_stopped():
    assert Cell().run(3600) is None


def test_the_timeout_ends_a_cell_that_still_steps():
    cell = Cell(timeout=10)
    assert cell.run(10, steps=1) is None
    assert cell.run(TICK, steps=1) == "timeout"
    inspect, _ = cell.actions
    assert inspect.stall.stepping and not inspect.closely


def test_each_step_starts_the_step_timeout_again():
    cell = Cell(step_timeout=5)
    for step in range(1, 20):
        cell.set(steps=step)
        assert cell.run(4) is None
    assert cell.run(2) == "step-timeout"


def test_a_stall_says_what_ran_in_it():
    cell, node, op = Cell(step_timeout=4), Op("MmBackward0", role="node"), Op("aten::mm")
    cell.set(running=[node, op], waits_on="lock")
    assert cell.run(5, ops=10, nodes=1, cpu_seconds=TICK) == "step-timeout"
    assert cell.actions[0].closely
    stall = cell.actions[0].stall
    assert (stall.ops, stall.nodes, stall.quiet, stall.cpu, stall.waits_on) == (320, 32, 0, 1, "lock")
    assert stall.hotspots == [Hotspot(op, node, 1.0)]


def test_a_transfer_that_moves_counts_against_no_limit():
    cell = Cell([Accepted()], timeout=2, step_timeout=1)
    assert cell.run(100, moved=1) is None
    cell.monitor.on_event(Running(Runtime()))
    assert cell.run(2, steps=1) is None
    cell.monitor.on_event(Ended(Ending()))
    assert cell.run(100, moved=1) is None
    assert cell.run(2) == "step-timeout"


def test_a_transfer_that_only_burns_cpu_gets_half_a_minute_more():
    cell = Cell([Accepted()], timeout=2)
    assert cell.run(31, cpu_seconds=TICK) is None
    assert cell.run(2, cpu_seconds=TICK) == "timeout"


@pytest.mark.parametrize("who", ["the machine", "the child", "the user"])
def test_time_spent_suspended_or_asking_counts_against_no_limit(who):
    cell = Cell(timeout=5)
    assert cell.run(2) is None
    if who == "the machine":
        cell.time += 1000
    elif who == "the child":
        cell.set(is_suspended=True)
        assert cell.run(1000) is None and cell.monitor.is_suspended
        cell.set(is_suspended=False)
    else:
        cell.monitor.on_question()
        cell.time += 1000
        cell.monitor.on_answer()
    assert cell.run(2) is None
    assert cell.run(2) == "timeout"


def test_an_interrupt_before_the_cell_begins_kills_at_once():
    assert Cell([Accepted()]).interrupt() == [Inspect, Kill]


def test_an_ignored_interrupt_kills_after_the_grace_with_the_stacks_read_once():
    cell = Cell()
    cell.run(3)
    assert cell.interrupt() == [Inspect, Interrupt, Thaw]
    assert cell.run(time_limits.GRACE) is None
    assert cell.actions == [Thaw()]
    assert cell.run(TICK) == "interrupt"
    assert cell.actions == [Kill("interrupt")]


def test_a_cell_that_obeys_an_interrupt_is_waited_for():
    cell = Cell()
    cell.run(1, steps=1)
    assert cell.interrupt() == [Interrupt, Thaw]
    cell.monitor.on_event(Ended(Ending()))
    assert cell.run(600) is None
    assert not cell.monitor.interrupted_late


@pytest.mark.parametrize(
    ("presses", "goes_on", "killed"),
    [
        (1, {"ops": 1}, False),
        (1, {"ops": 1, "steps": 1}, False),
        (1, {"cpu_seconds": TICK}, False),
        (1, {"subprocess_cpu_seconds": TICK}, False),
        (2, {"ops": 1}, True),
        (1, {}, True),
    ],
)
def test_one_stop_ends_only_a_child_that_is_blocked(presses, goes_on, killed):
    cell = Cell()
    cell.run(1, steps=1)
    for _ in range(presses):
        cell.interrupt()
    assert cell.run(60, **goes_on) == ("interrupt" if killed else None)


def test_max_memory_surveys_before_it_kills():
    cell = Cell(max_memory=500 * MIB)
    assert [cell.grow(megabytes, free=8000) for megabytes in (300, 400, 500, 600)] == [None] * 3 + [
        "max-memory"
    ]
    assert [type(action) for action in cell.actions] == [Inspect, Survey, Kill]
    summary = cell.monitor.memory.summary("max-memory")
    assert (summary.limit, summary.per_step) == (500 * MIB, 100 * MIB)


GROWTHS = {  # MB in use and MB reserved, before the cell and at each sample; and the block to blame
    "one block": ([(100, 200), (150, 1300), (400, 1300), (600, 1300)], 1100),
    "one block, seen when it is mostly filled": ([(100, 200), (900, 1300)], 1100),
    "small blocks": ([(100, 200), (200, 300), (300, 400), (600, 700)], None),
    "small blocks between two samples that are far apart": ([(100, 200), (590, 698)], None),
    "small blocks after a large one that is never filled": ([(100, 200), (100, 1300), (600, 1800)], None),
    "small blocks after a large one that is freed": ([(100, 200), (150, 1300), (100, 200), (600, 700)], None),
}


@pytest.mark.parametrize("growth", GROWTHS)
def test_one_allocation_is_blamed_only_if_it_is_being_filled(growth):
    readings, blamed = GROWTHS[growth]
    before, *samples = (
        MemorySample(used * MIB, Room(8 * GIB, 12 * GIB), reserved=reserved * MIB)
        for used, reserved in readings
    )
    limits = MemoryLimits(500 * MIB)
    limits.start_from(before)
    stops = [limits.add(sample, 0, now) for now, sample in enumerate(samples)]
    assert stops[-1] == "max-memory"
    assert limits.summary("max-memory").allocation == (blamed and blamed * MIB)


def test_a_full_machine_stops_only_a_run_that_grows():
    cell = Cell()
    assert not any(cell.grow(11_000, free=200) for _ in range(100))
    assert cell.monitor.memory.is_tight
    assert cell.grow(11_150, free=50) == "machine-memory"


def test_a_notice_comes_sooner_when_steps_were_fast_and_not_while_the_cell_prints():
    quiet, stepping = Cell(), Cell()
    stepping.run(2, steps=1)
    for cell in (quiet, stepping):
        cell.run(6)
    assert (quiet.monitor.stall_to_notice(), stepping.monitor.stall_to_notice().seconds) == (None, 6)
    stepping.monitor.on_output()
    assert stepping.monitor.stall_to_notice() is None
    quiet.run(25)
    assert quiet.monitor.stall_to_notice()


@pytest.mark.parametrize("await_done", [False, True])
def test_large_results_are_read_only_once_the_child_has_freed_its_copy(await_done):
    state = Cell(
        [Accepted(), Running(Runtime()), Ended(Ending()), ResultsWritten("out", await_done)]
    ).monitor.state
    assert state.has_finished != await_done
    state.apply(Done())
    assert state.has_finished


def test_a_fault_keeps_the_stage_that_it_came_in_and_warnings_come_once():
    state = Cell([Accepted(), Warned("a"), Warned("a"), fault := Faulted("x", "y"), Done()]).monitor.state
    assert (state.stage, state.problem, state.warnings) == (RunStage.ACCEPTED, fault, ["a"])


def test_a_child_that_holds_the_variables_is_interrupted_once_its_cell_has_begun():
    cell = Cell([Accepted()], spares_child=True)
    assert cell.interrupt() == [] and cell.run(1) is None
    cell.monitor.on_event(Running(Runtime()))
    cell.run(TICK)
    assert cell.actions == [Interrupt(), Thaw()]
    assert cell.run(time_limits.GRACE + 1) == "interrupt"
