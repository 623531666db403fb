"""What `Runtime.statistics` returns. ``GET /stats`` is the same as JSON."""

import attrs


@attrs.frozen(kw_only=True)
class RequestStatistics:
    """Requests that are open now, and how the others ended."""

    running: int
    waiting: int
    paused: int  # Not being computed, because their readers are behind or they are ending.
    completed: int
    cancelled: int
    failed: int
    rejected: int


@attrs.frozen(kw_only=True)
class BlockStatistics:
    """KV blocks. Always ``free + leased + cached == total``."""

    total: int
    free: int
    leased: int
    cached: int


@attrs.frozen(kw_only=True)
class MemoryStatistics:
    budget_bytes: int
    cached_bytes: int
    reserved_bytes: int  # Set aside for open requests, bodies, connections and browser streams.
    rss_bytes: int  # Of the whole process.


@attrs.frozen(kw_only=True)
class TokenStatistics:
    """Totals since the runtime opened."""

    prompt: int
    cached: int  # Prompt tokens that came from the cache.
    generated: int
    drafted: int  # Tokens proposed by speculation.
    accepted: int  # Those of them that were right.


@attrs.frozen(kw_only=True)
class Statistics:
    requests: RequestStatistics
    blocks: BlockStatistics
    memory: MemoryStatistics
    tokens: TokenStatistics
