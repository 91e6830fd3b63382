"""SciPy's sparse matrices."""

PACKAGES = ("scipy.sparse",)
