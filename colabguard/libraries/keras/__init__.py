"""Keras 3."""

LOOP_MODULES = ("keras",)
