"""Child process: what the failing line was working on. Describing it runs none of the user's code."""
