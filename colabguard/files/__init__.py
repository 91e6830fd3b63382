"""Keep code that runs a second time from changing the user's files. docs/architecture.md has the design."""
