"""scikit-learn."""

PACKAGES = ("sklearn",)
