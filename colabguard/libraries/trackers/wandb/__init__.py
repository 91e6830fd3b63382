"""Weights & Biases. A run lives in a service process, to which the notebook and the child both attach."""

PACKAGES = ("wandb",)
