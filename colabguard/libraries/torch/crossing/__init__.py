"""How tensors, modules and optimizers cross, and what they need of a device."""
