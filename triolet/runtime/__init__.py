"""Request scopes, the scheduler, the block pool, the prefix cache and the memory budget."""
