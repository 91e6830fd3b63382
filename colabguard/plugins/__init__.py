"""How libraries plug in: finding them, and the interfaces that need nothing else of the core."""
