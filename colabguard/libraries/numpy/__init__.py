"""NumPy."""

PACKAGES = ("numpy",)
