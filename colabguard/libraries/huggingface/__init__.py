"""Hugging Face's transformers and accelerate."""

PACKAGES = ("transformers", "accelerate")
LOOP_MODULES = ("transformers.trainer",)
