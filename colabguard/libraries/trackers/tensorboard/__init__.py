"""TensorBoard's writers."""

PACKAGES = ("tensorboard", "tensorboardX")
