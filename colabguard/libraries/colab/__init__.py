"""Colab's kernel and front end."""

PACKAGES = ("google.colab",)
