"""Notebook process: this notebook's stored runs, and which of them a command means."""
