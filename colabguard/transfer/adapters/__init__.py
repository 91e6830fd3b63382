"""How the objects of particular libraries cross. Each module is imported on first need."""
