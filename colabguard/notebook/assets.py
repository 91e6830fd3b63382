"""Notebook process: the files in js/, which a wheel carries inside the package."""

from __future__ import annotations

import functools
from pathlib import Path


@functools.cache
def asset(name: str) -> str:
    package = Path(__file__).parents[1]
    folder = package / "js" if (package / "js").is_dir() else package.parent / "js"
    return (folder / name).read_text(encoding="utf-8")


def styled(html: str) -> str:
    """On Colab each cell's output is a page of its own, so each view brings its style."""
    return f"<style>{asset('widget.css')}</style>{html}"
