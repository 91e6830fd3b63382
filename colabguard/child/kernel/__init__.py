"""Child process: ipykernel, its shell and its output, and what is said when a cell fails."""
