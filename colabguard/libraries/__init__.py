"""All that knows one outside library, as one file or one folder.

Nothing imports these. plugins/discovery.py finds them, and docs/architecture.md shows how to add one.
"""
