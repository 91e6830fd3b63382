"""Pillow."""

PACKAGES = ("PIL",)
