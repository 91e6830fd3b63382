"""Child process: read the user's code, and rewrite it so that its loops can be followed."""
