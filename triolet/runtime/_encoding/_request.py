"""The life of a request to embed or to rerank: its cancel scope, and its one outcome."""

from __future__ import annotations

import copy
from typing import NoReturn

import attrs
import trio

from triolet._errors import DeadlineError, InvalidRequestError, TrioletError
from triolet._protocol import Floats, TextEncoder, Vision
from triolet.runtime._budget._buffers import Account
from triolet.runtime._budget._division import REQUEST_BYTES
from triolet.runtime._budget._workspace import Workspace
from triolet.runtime._encoding._batches import Job
from triolet.runtime._encoding._passes import PassRunner
from triolet.runtime._encoding._texts import Texts, item_bytes
from triolet.runtime._input._prompts import SECONDS_PER_CHARACTER
from triolet.runtime._observe._ledger import LedgerEntry
from triolet.runtime._observe._statistics import Usage


@attrs.frozen(eq=False)
class Encoders:
    """The encoders that a runtime has, and what runs their passes."""

    runner: PassRunner
    embedding: TextEncoder | None = None
    rerank: TextEncoder | None = None
    vision: Vision | None = None

    def texts_to_embed(
        self, texts: object, truncate: object, prompt_name: object, dimensions: object
    ) -> Texts:
        model = self.embedding or _refuse("embedding")
        return Texts.to_embed(model, texts, truncate, prompt_name, dimensions)

    def texts_to_rank(self, query: object, documents: object, truncate: object) -> Texts:
        return Texts.to_rank(self.rerank or _refuse("rerank"), query, documents, truncate)


def _refuse(kind: str) -> NoReturn:
    message = f"no {kind} model is loaded; name one with --{kind}-model ({kind}_model= in Python)"
    raise InvalidRequestError(message, "model")


@attrs.define
class _Progress:
    """What the ledger reads of the request."""

    usage: Usage
    finish_reason: str | None = None


class EncodingRequest:
    """Takes one call of `Runtime.embed` or `Runtime.rerank` from its texts to its results."""

    def __init__(
        self, runner: PassRunner, workspace: Workspace, entry: LedgerEntry, timeout: float
    ) -> None:
        self._runner = runner
        self._workspace = workspace
        self._entry = entry
        self._timeout = timeout
        self._scope = trio.CancelScope(relative_deadline=timeout)
        self._job: Job | None = None
        self._error: TrioletError | None = None

    @property
    def state(self) -> str:
        return "running" if self._job is not None and self._job.has_started else "waiting"

    def interrupt(self, error: TrioletError) -> None:
        """Cancel `run`, which then raises *error*."""
        if not self._scope.cancel_called:
            self._error = copy.copy(error)  # Without a traceback, which could lead back here.
            self._scope.cancel()

    async def run(self, texts: Texts, account: Account) -> tuple[list[Floats], Usage]:
        """Return a result for each text. All that it needs meanwhile is held in *account*."""
        with self._scope:
            size = REQUEST_BYTES + texts.result_bytes
            account.hold(size, texts.param)  # Now, so that a refusal costs no tokenizing.
            seconds = SECONDS_PER_CHARACTER * texts.rough_length
            items = await self._workspace.run(texts.tokenize, texts.param, seconds)
            account.hold(size + sum(map(item_bytes, items)), texts.param)
            num_tokens = sum(map(len, items))
            usage = Usage(prompt_tokens=num_tokens, completion_tokens=0, cached_tokens=0)
            self._entry.admit(progress := _Progress(usage))
            self._job = Job(texts.model.encoder, items)
            results = await self._runner.encode(self._job)
            progress.finish_reason = "embedded" if texts.query is None else "ranked"
            return results, usage
        if self._error is None:
            raise DeadlineError(f"the texts were not all encoded after {self._timeout:g} s")
        raise copy.copy(self._error)
