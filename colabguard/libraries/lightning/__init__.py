"""Lightning, under each of its names."""

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
LOOP_MODULES = ("lightning.pytorch", "pytorch_lightning")
