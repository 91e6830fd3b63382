"""Child process: run the cell, record ops and steps, write snapshots."""
