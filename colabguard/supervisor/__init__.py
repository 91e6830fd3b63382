"""Notebook process, no UI: start, watch and stop the child, and collect evidence."""
