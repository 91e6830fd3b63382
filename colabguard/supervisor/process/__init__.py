"""Notebook process: start a child, keep it, look at it from outside, and end it."""
