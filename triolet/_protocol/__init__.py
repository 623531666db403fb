"""All that the runtime and the model know of each other: plain data, and a few interfaces."""

from triolet._protocol._chores import UNLIMITED, Allowance
from triolet._protocol._grammars import Constraint, Grammar
from triolet._protocol._prompts import (
    EFFORTS,
    THOUGHT_CLOSER,
    THOUGHT_OPENER,
    CallFormat,
    Chat,
    FillInFormat,
    Message,
    Tokenizer,
)
from triolet._protocol._steps import (
    BLOCK_TOKENS,
    MAX_DRAFT_ROWS,
    BrokenModelError,
    DraftRequest,
    Ids,
    Model,
    Sampling,
    ScoreRequest,
    Span,
    SpanResult,
    StateBlocks,
    Step,
    TokenScore,
)

__all__ = [
    "BLOCK_TOKENS",
    "EFFORTS",
    "MAX_DRAFT_ROWS",
    "THOUGHT_CLOSER",
    "THOUGHT_OPENER",
    "UNLIMITED",
    "Allowance",
    "BrokenModelError",
    "CallFormat",
    "Chat",
    "Constraint",
    "DraftRequest",
    "FillInFormat",
    "Grammar",
    "Ids",
    "Message",
    "Model",
    "Sampling",
    "ScoreRequest",
    "Span",
    "SpanResult",
    "StateBlocks",
    "Step",
    "TokenScore",
    "Tokenizer",
]
