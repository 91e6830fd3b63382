"""pandas."""

PACKAGES = ("pandas",)
