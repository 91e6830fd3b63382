"""Child process: run a failed cell again, and trace the step that failed."""
