"""Both processes: the files of a run and of a child, and their formats."""
