"""Notebook process: run a failed cell again, for `%guard why`, `%guard repro` and the debugger."""
