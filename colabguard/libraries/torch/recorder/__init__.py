"""Child process: write each op that torch runs to the ring."""
