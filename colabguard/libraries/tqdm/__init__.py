"""tqdm."""

PACKAGES = ("tqdm",)
