"""Both processes: find the adapter for a type, and the parts that adapters are built from."""
