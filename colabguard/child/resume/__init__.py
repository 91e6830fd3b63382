"""Child process: get back into the loop that a snapshot was taken in."""
