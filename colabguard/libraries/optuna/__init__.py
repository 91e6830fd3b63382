"""Optuna."""

PACKAGES = ("optuna",)
