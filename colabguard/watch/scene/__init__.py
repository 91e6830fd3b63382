"""Describe the line that failed: its variables, its batch, its exception and what holds memory."""
