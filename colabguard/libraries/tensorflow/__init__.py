"""TensorFlow, as far as Keras needs it."""

PACKAGES = ("tensorflow",)
