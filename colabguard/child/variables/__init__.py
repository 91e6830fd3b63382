"""Child process: its half of where variables live. The notebook's half is supervisor/variables/."""
