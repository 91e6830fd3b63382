"""Watch torch in one process: record its ops, count its steps, and check its weights."""
