"""Both processes: the bytes of tensors and arrays, which travel beside the pickle."""
