"""Child process: follow a cell's loops, take its snapshots, and trace a replay's failing step."""
