"""Both processes: walk the objects that cross, name them, and see which have changed."""
