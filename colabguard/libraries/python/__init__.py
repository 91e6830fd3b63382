"""Python and its standard library."""

PACKAGES = ("builtins",)
