"""Numba's compiled functions."""

PACKAGES = ("numba",)
