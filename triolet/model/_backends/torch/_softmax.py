"""Attention's arithmetic, one page of keys at a time, so that its memory has a bound."""

from __future__ import annotations

import torch
from torch import Tensor


def quarantine(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return what to store, so that a value that is not finite spoils only those that see it.

    Earlier positions weigh a value by zero, which would not hide NaN or infinity. So such a value
    is stored as zeros under a key of NaN, which only later positions see.
    """
    is_spoiled = ~values.isfinite().all(-1, keepdim=True)
    return keys.masked_fill(is_spoiled, torch.nan), values.masked_fill(is_spoiled, 0)


class RunningSoftmax:
    """Holds in `attended` what some queries get from the pages that have been added so far.

    Args:
        queries: ``[tokens, KV heads, group, key size]``, in float32 and already scaled.
        sinks: For each head, a score that takes part in the softmax but has no value.
        soft_cap: Scores go through a tanh that keeps them below this.
    """

    def __init__(
        self, queries: Tensor, value_size: int, sinks: Tensor | None, soft_cap: float | None = None
    ) -> None:
        self._queries, self._soft_cap = queries, soft_cap
        self.attended = queries.new_zeros(*queries.shape[:-1], value_size)
        # The log of the softmax's denominator. It starts finite, since a page may be out of sight.
        self._log_total = torch.full_like(queries[..., :1], -1e30)
        if sinks is not None:
            self._log_total = self._log_total.maximum(sinks.reshape(self._log_total.shape[1:]))

    def add_page(self, keys: Tensor, values: Tensor, is_seen: Tensor) -> None:
        """Keys and values are ``[page, KV heads, size]``, and *is_seen* is ``[tokens, page]``."""
        scores = torch.einsum("thgd,phd->thgp", self._queries, keys)
        if self._soft_cap is not None:
            scores.div_(self._soft_cap).tanh_().mul_(self._soft_cap)
        scores.masked_fill_(~is_seen[:, None, None], -torch.inf)
        total = self._log_total.logaddexp(scores.logsumexp(-1, keepdim=True))
        self.attended *= (self._log_total - total).exp()
        self.attended += torch.einsum("thgp,phd->thgd", scores.sub_(total).exp_(), values)
        self._log_total = total
