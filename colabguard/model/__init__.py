"""Plain data, shared by both processes."""
