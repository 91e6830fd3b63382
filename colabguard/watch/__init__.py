"""Watch one process: its ops, steps, NaNs and crashes. Nothing here needs IPython."""
