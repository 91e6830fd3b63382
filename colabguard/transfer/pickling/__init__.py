"""Both processes: the pickler and the unpickler, and what a type adapter is."""
