"""A library is added by one file, and nothing of it loads until its package is imported."""

import shutil
from pathlib import Path

import pytest

import colabguard
from tests.folders import ROOT

PLUGIN = """
from colabguard.transfer.process_settings import Setting

SETTINGS = {
    "gauge": Setting("The gauge's level", "gauge", lambda gauge: {"level": gauge.level}, setattr),
}
"""


@pytest.fixture
def with_library(start, tmp_path):
    """Starts a notebook on a copy of colabguard that has one more file in libraries/."""

    def with_library(text):
        site = tmp_path / "site-packages"
        shutil.copytree(Path(colabguard.__file__).parent, site / "colabguard")
        shutil.copytree(ROOT / "js", site / "colabguard" / "js", dirs_exist_ok=True)
        (site / "colabguard" / "libraries" / "gauge.py").write_text(text)
        (site / "gauge.py").write_text("level = 0")
        return start(env={"PYTHONPATH": str(site)})

    return with_library


def test_one_file_makes_a_librarys_setting_cross(with_library):
    notebook = with_library(PLUGIN)
    notebook.ok("%%guarded\npass")
    assert not notebook.value("'colabguard.libraries.gauge' in __import__('sys').modules")
    notebook.ok("import gauge; setattr(gauge, 'level', 3)")
    assert notebook.ok("%%guarded\nprint(gauge.level); setattr(gauge, 'level', 4)").stdout == "3\n"
    assert notebook.value("gauge.level") == 4


def test_a_broken_one_costs_only_itself(with_library):
    notebook = with_library("from gauge import moved\nSETTINGS = {}")
    notebook.ok("import gauge")
    output = notebook.ok("%%guarded\nprint(gauge.level)")
    assert output.stdout == "0\n"
    assert output.stderr.count("The settings of gauge do not cross (ImportError") == 1


def test_loading_the_extension_imports_no_library(start):
    notebook = start(torch=True)
    notebook.ok("%%guarded\nx = 1")
    assert (
        notebook.value("[name for name in ('torch', 'numpy', 'pandas') if name in __import__('sys').modules]")
        == []
    )
