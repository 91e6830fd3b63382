"""Private names of Matplotlib."""

from __future__ import annotations

import sys
from typing import Any


def open_figures() -> list[Any]:
    """`plt.title` changes the current one. `plt.figure(number)` would make another one current."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    return [manager.canvas.figure for manager in helpers.Gcf.get_all_fig_managers()] if helpers else []
