"""Private names of NumPy."""

GLOBAL_GENERATOR = "numpy.random.mtrand", "_rand"  # its module and its name
GENERATOR_CLASS = "numpy.random._generator.Generator"
MAPPING = "_mmap"  # the attribute of a memmap that holds its `mmap` object
