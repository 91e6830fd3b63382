"""PyTorch."""

PACKAGES = ("torch",)
PRELOAD = True  # its hooks must be in place before a cell imports it
