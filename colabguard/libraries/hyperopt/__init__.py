"""hyperopt."""

PACKAGES = ("hyperopt",)
