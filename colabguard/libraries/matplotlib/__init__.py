"""Matplotlib."""

PACKAGES = ("matplotlib",)
