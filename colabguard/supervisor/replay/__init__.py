"""Notebook process: run a failed cell again, for `%guard why` and `%guard repro`."""
