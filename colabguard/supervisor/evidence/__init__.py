"""Notebook process: read what a run left behind."""
