"""The memory budget: how it is divided, and how requests take their share of it."""
