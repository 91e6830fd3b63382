"""Keras 3."""

PACKAGES = ("keras",)
LOOP_MODULES = ("keras",)
