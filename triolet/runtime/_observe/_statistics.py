"""The counts that callers get: `Runtime.statistics`, which is also ``/stats``, and `Usage`."""

import attrs


@attrs.frozen(kw_only=True)
class RequestStatistics:
    """Counts the requests that are open now, and how the others ended."""

    running: int
    waiting: int
    paused: int  # Not being computed, because their readers are behind or they are ending.
    completed: int
    cancelled: int
    failed: int
    rejected: int


@attrs.frozen(kw_only=True)
class BlockStatistics:
    """Counts the blocks in each state. Always ``free + leased + cached == total``."""

    total: int
    free: int
    leased: int
    cached: int


@attrs.frozen(kw_only=True)
class MemoryStatistics:
    """Gives the memory budget, and what is using it."""

    budget_bytes: int
    cached_bytes: int
    reserved_bytes: int  # For open requests and their chores, connections and browser streams.
    rss_bytes: int  # Of the whole process.


@attrs.frozen(kw_only=True)
class TokenStatistics:
    """Counts tokens since the runtime opened."""

    prompt: int
    cached: int  # Prompt tokens that came from the cache.
    generated: int
    drafted: int  # Tokens proposed by speculation.
    accepted: int  # Those of them that were right.


@attrs.frozen(kw_only=True)
class Statistics:
    """A snapshot of a runtime's counts."""

    requests: RequestStatistics
    blocks: BlockStatistics
    memory: MemoryStatistics
    tokens: TokenStatistics


@attrs.frozen(kw_only=True)
class Usage:
    """Counts the tokens of one request."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # Of the prompt.
    reasoning_tokens: int = 0  # Of the completion.

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens
