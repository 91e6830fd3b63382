"""Snapshots: what a run has changed so far, as patches that can be applied even after a restart.

An object that the notebook sent is written as an anchor: its path from a variable. The path finds
it again, or its successor once the set-up cells have run again. Data that the run only reads costs
one anchor.
"""
