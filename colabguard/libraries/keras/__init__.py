"""Keras 3."""

PACKAGES = ("keras",)
