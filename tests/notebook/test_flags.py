"""Flags as people type them give what the clean form gives."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.error import UsageError

from colabguard.model.cell import Cadence, Options
from colabguard.notebook.flags import HelpShown, command_from, options_from


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("--timeout 10m", {"timeout": 600}),
        ("--timeout=1H", {"timeout": 3600}),
        ("--TIMEOUT 90S", {"timeout": 90}),
        ("--timeout 1h 30 min --why", {"timeout": 5400, "why": True}),
        ("--timeout=1.5 hours", {"timeout": 5400}),
        ("--timeout 1e3", {"timeout": 1000}),
        ("\N{EM DASH}step_timeout\N{NO-BREAK SPACE}500ms # a comment", {"step_timeout": 0.5}),
        ("--max-memory 8 GB --nan WARN", {"max_memory": 8 << 30, "nan": "warn"}),
        ("--snapshot-every 5m", {"snapshots": Cadence(seconds=300)}),
        ("--snapshot-every 1,000 Steps", {"snapshots": Cadence(steps=1000)}),
        ("--snapshot-every OFF", {"snapshots": Cadence(enabled=False)}),
        ("--snapshot-every 2k --timeout off", {"snapshots": Cadence(steps=2000), "timeout": None}),
        ("--Resume", {"resume": ""}),
        (
            "--resume 20260101-120000-ab12cd --no-blocking",
            {"resume": "20260101-120000-ab12cd", "blocking": False},
        ),
        ("--blocking", {"blocking": True}),
    ],
)
def test_flags_as_they_are_typed(line, meant):
    assert options_from(line, Options()) == Options(**meant)


@pytest.mark.parametrize(
    "line",
    [
        "--timeout 1 30",
        "--timeout 1h30",
        "--timeout 5 parsecs",
        "--snapshot-every 1,5",
        "--snapshot-every 2.5",
    ],
)
def test_what_could_be_misread_is_refused(line):
    with pytest.raises(UsageError, match="is not a"):
        options_from(line, Options())


@given(
    st.lists(st.sampled_from(["--timeout", "--max-memory", "--snapshot-every", "-h"]) | st.text(max_size=6))
)
def test_any_line_gives_options_help_or_a_usage_error(words):
    try:
        outcome = options_from(" ".join(words), Options())
    except (UsageError, HelpShown) as error:
        outcome = error
    assert isinstance(outcome, Options | UsageError | HelpShown)


def test_a_command_has_any_case_and_a_path_keeps_its_own():
    assert command_from("REPRO Out --Python /A/b") == (
        "repro",
        {"folder": "Out", "python": "/A/b", "rerun_commands": False},
    )


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("%%guarded --help", "--step-timeout TIME"),
        ("%%guarded -h\nran = 1", "The cell was not run"),
        ("%guard help", "list the stored runs"),
        ("%guard restore --help", "--partial"),
    ],
)
def test_help(light, cell, said):
    assert said in light.ok(cell).stdout
    assert light.value("'ran' in globals()") is False
