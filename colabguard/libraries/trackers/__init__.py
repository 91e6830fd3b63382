"""Experiment trackers, one folder for each."""
