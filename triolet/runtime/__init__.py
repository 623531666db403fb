"""Takes requests and schedules their replies within the budget. It has no tensors and no HTTP."""
