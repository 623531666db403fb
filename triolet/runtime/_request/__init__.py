"""A request's life: its nursery, its tasks, its stream, and conversations made of requests."""
