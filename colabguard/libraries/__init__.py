"""All that knows one outside library: a file named for its package, or a folder that lists `PACKAGES`.

Nothing imports these. colabguard/plugins.py finds them, and docs/architecture.md shows how to add one.
"""
