"""A language-model streaming runtime on Trio, where leaving frees everything.

`triolet.asyncio` and `triolet.sync` offer the same runtime to programs that don't use Trio.
"""

import importlib
from typing import TYPE_CHECKING

from triolet._errors import (
    ConversationBusyError,
    DeadlineError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    ParseError,
    RequestTooLargeError,
    RuntimeClosedError,
    StalledError,
    StartupError,
    TrioletError,
)
from triolet._open import open_runtime
from triolet.runtime._budget._buffers import Reservation
from triolet.runtime._encoding._results import Embeddings, Ranking
from triolet.runtime._input._continuation import Continuation
from triolet.runtime._input._options import Options
from triolet.runtime._observe._statistics import Statistics, Usage
from triolet.runtime._output._scores import Logprob
from triolet.runtime._output._values import Choice, Chunk, Reply, ToolCall
from triolet.runtime._request._conversation import Conversation
from triolet.runtime._request._stream import Stream
from triolet.runtime._runtime import Limits, Runtime

__all__ = [
    "Choice",
    "Chunk",
    "Continuation",
    "Conversation",
    "ConversationBusyError",
    "DeadlineError",
    "Embeddings",
    "GenerationError",
    "InvalidRequestError",
    "Limits",
    "Logprob",
    "Options",
    "OverloadedError",
    "ParseError",
    "Ranking",
    "Reply",
    "RequestTooLargeError",
    "Reservation",
    "Runtime",
    "RuntimeClosedError",
    "StalledError",
    "StartupError",
    "Statistics",
    "Stream",
    "ToolCall",
    "TrioletError",
    "Usage",
    "open_runtime",
]

if TYPE_CHECKING:
    from triolet import asyncio as asyncio
    from triolet import sync as sync
else:

    def __getattr__(name: str) -> object:
        """Import a bridge when it is first used, so that ``import triolet`` is enough."""
        if name in ("asyncio", "sync"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
