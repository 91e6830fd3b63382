"""Child process: heavy tracing, for the one step of a replay that failed the first time."""
