"""The kernels that belong to one kind of sublayer."""
