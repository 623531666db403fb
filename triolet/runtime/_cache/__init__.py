"""Who holds each block: the pool, the prefix cache, snapshots, leases, and the lower tiers."""
