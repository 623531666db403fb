"""Who holds each block: the pool, the prefix cache, leases, and the tiers below memory."""
