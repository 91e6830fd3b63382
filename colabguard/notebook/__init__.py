"""Notebook process: the magics, the output relay and the widget."""
