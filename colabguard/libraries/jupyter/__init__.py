"""IPython, ipykernel and ipywidgets."""

PACKAGES = ("IPython",)
