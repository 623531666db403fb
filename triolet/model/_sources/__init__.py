"""Where a model's files and tensors come from."""
