"""Both processes: what the user's code reads, assigns and loops over, and whose code a frame runs."""
