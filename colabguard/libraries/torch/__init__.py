"""PyTorch."""

PRELOAD = True  # its hooks must be in place before a cell imports it
