"""Hugging Face's transformers and accelerate."""

PACKAGES = ("transformers", "accelerate")
