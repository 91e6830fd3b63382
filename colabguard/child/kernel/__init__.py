"""Child process: the kernel's shell, streams and signals, and its watch on secrets and outside effects."""
