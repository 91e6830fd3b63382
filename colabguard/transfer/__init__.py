"""Both processes: variables out to the child, and changes back into the same objects."""
