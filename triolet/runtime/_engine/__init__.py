"""The loop that plans a step, has the model run it, and commits the result."""
