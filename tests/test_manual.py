"""The manual's links lead somewhere, and its table of libraries names tests that exist."""

import re

import pytest

from tests.folders import ROOT, TESTS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_each_library_has_a_test():
    files = [*TESTS.rglob("test_*.py"), *TESTS.glob("scenarios/*.txt")]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    known = " ".join(re.findall(r"^(?:def test_|=== )([\w-]+)", text, re.MULTILINE))
    rows = re.findall(r"^\| .* \|$", (ROOT / "docs/libraries.md").read_text(encoding="utf-8"), re.MULTILINE)
    for row in rows[1:]:
        names = re.findall(r"`(.+?)`", row.split("|")[-2])
        assert names and all(name in known for name in names), row
