"""Child process: follow a cell's loops, count and check its steps, and take snapshots."""
