"""Both processes: all of a notebook's variables to disk and back, in groups that share objects."""
