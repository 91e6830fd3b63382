"""Notebook process: this notebook's stored runs and checkpoints, and which of them a command means."""
