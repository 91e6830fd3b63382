"""Support for outside libraries, with one file or one folder for each.

Nothing imports these. plugins/discovery.py finds them, and docs/architecture.md shows how to add one.
"""
