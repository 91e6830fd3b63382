"""Child process: run each cell in a kernel of its own, follow its loops, take snapshots and resume them."""
