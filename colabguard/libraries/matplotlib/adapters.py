"""Matplotlib's `rcParams`, and the figures that pyplot holds."""

from __future__ import annotations

from colabguard.libraries.matplotlib import compat
from colabguard.transfer.adapters.instances import shared_or_copied
from colabguard.transfer.pickling.type_adapter import TypeSupport

ADAPTERS = TypeSupport(
    {"matplotlib.RcParams": shared_or_copied("matplotlib", "rcParams")}, holds=compat.open_figures
)
