"""Recognise secrets, collect them, and mask them in what is stored."""
