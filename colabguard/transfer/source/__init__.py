"""Both processes: what code refers to, and whose code it is."""
