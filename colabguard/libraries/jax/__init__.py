"""JAX."""

PACKAGES = ("jax",)
