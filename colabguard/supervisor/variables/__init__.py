"""Notebook process: where a cell's variables live, and how its results come back."""
