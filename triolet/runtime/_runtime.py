"""The runtime as its users see it."""

from __future__ import annotations

import contextvars
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Unpack

import attrs
import prometheus_client
import trio

from triolet import _request_log
from triolet._checks import check_timeout
from triolet._errors import (
    DeadlineError,
    GenerationError,
    RuntimeClosedError,
    TrioletError,
)
from triolet._nurseries import unwrap_lone_exception
from triolet._protocol import Floats, Message, Model, Tokenizer
from triolet._settings import RuntimeSettings
from triolet._system._memory import resident_bytes
from triolet.runtime._budget._buffers import Buffers, Reservation
from triolet.runtime._budget._division import BudgetDivision
from triolet.runtime._budget._workspace import Workspace
from triolet.runtime._cache._snapshots import make_cache
from triolet.runtime._cache.tiers._tiers import Storage, Tiers
from triolet.runtime._encoding._no_decoder import NoPrompts
from triolet.runtime._encoding._passes import PassRunner
from triolet.runtime._encoding._request import Encoders, EncodingRequest
from triolet.runtime._encoding._results import Embeddings, Ranking
from triolet.runtime._encoding._texts import Texts
from triolet.runtime._engine._engine import Engine
from triolet.runtime._engine._scheduler import Scheduler
from triolet.runtime._engine._worker import ModelThread, Worker
from triolet.runtime._images._feeding import ImageFeeder
from triolet.runtime._images._reading import ImageReader
from triolet.runtime._input._continuation import Continuation
from triolet.runtime._input._grammars import Grammars
from triolet.runtime._input._options import (
    Options,
    StreamOptions,
    given,
    take_stream_options,
)
from triolet.runtime._input._prompts import Prompt, PromptReader
from triolet.runtime._observe._ledger import Ledger
from triolet.runtime._observe._metrics import StatisticsCollector
from triolet.runtime._observe._statistics import (
    MemoryStatistics,
    RequestStatistics,
    Statistics,
    Usage,
)
from triolet.runtime._output._values import Reply
from triolet.runtime._request._admission import Admission
from triolet.runtime._request._conversation import Conversation
from triolet.runtime._request._request import Request
from triolet.runtime._request._stream import Stream, read_whole_reply

CLOSING_SECONDS = 5  # For the tiers' last writes, if there was no drain.


@attrs.frozen(kw_only=True)
class Limits:
    """Says how much a runtime can take."""

    max_context: int  # Tokens of a prompt and its reply, by the model or by the pool.
    max_requests: int  # Running and waiting.
    buffer_bytes: int  # What `Runtime.reserve` and open requests share.
    # These four are 0 without such a model.
    max_image_tokens: int = 0  # Of one image.
    max_embedding_tokens: int = 0  # Of one text.
    max_dimensions: int = 0  # Of its vector.
    max_rerank_tokens: int = 0  # Of a query and one document.


class Runtime:
    """A loaded model, ready to generate. Made by `triolet.open_runtime`.

    Attributes:
        model: Its `served_model_name`, or else the name or folder that it was opened with.
        embedding_model, rerank_model: The names of those, or None where it has none.
        limits: What it can take.
        metrics: Its Prometheus registry. Collect from it on the Trio thread.
    """

    def __init__(
        self,
        *,
        name: str,
        model: Model,
        worker: Worker,
        tokenizer: Tokenizer,
        defaults: Mapping[str, Any],
        max_context: int,
        division: BudgetDivision,
        settings: RuntimeSettings,
        storage: Storage | None = None,
        encoders: Encoders | None = None,
    ) -> None:
        cache_size = settings.cache_size
        self._cache = make_cache(
            model,
            max_idle=model.num_blocks if cache_size is None else cache_size // division.block_bytes,
            ttl=settings.cache_ttl,
        )
        scheduler = Scheduler(
            model,
            self._cache,
            max_running=settings.max_running,
            speculate=not settings.no_speculate,
            end_tokens=tokenizer.end_tokens,
        )
        self._engine = Engine(scheduler, worker)
        self._tokenizer = tokenizer
        self._workspace = Workspace(division.workspace, division.image_chore_bytes)
        self._grammars = Grammars(tokenizer, self._workspace)
        self._encoders = encoders or Encoders(PassRunner(ModelThread()))
        vision = self._encoders.vision
        self._images = ImageFeeder(vision, self._engine, self._encoders.runner, self._workspace)
        self._prompts = (PromptReader if model.num_blocks else NoPrompts)(
            tokenizer,
            defaults,
            max_context,
            division.pool_tokens,
            self._workspace,
            ImageReader(vision, self._cache, self._workspace),
        )
        self._settings = settings
        self._division = division
        self._buffers = Buffers(division.buffers)
        self._admission = Admission(
            self._buffers, max_running=settings.max_running, max_waiting=settings.max_waiting
        )
        self._nursery: trio.Nursery | None = None
        self.model = settings.served_model_name or name
        embedding, rerank = self._encoders.embedding, self._encoders.rerank
        self.embedding_model = embedding.name if embedding else None
        self.rerank_model = rerank.name if rerank else None
        self.limits = Limits(
            max_context=self._prompts.capacity,
            max_requests=self._admission.max_requests,
            buffer_bytes=division.buffers,
            max_image_tokens=vision.max_image_tokens if vision else 0,
            max_embedding_tokens=embedding.encoder.max_tokens if embedding else 0,
            max_dimensions=embedding.dimensions if embedding else 0,
            max_rerank_tokens=rerank.encoder.max_tokens if rerank else 0,
        )
        self.metrics = prometheus_client.CollectorRegistry()
        self._ledger = Ledger(self.metrics)
        self.metrics.register(StatisticsCollector(self.model, self.statistics, self._ledger))
        self._tiers = Tiers(storage or Storage(), self._engine, settings, self.metrics)

    @property
    def accepting(self) -> bool:
        """False once it is draining or closed, or its engine has died."""
        return self._admission.is_accepting

    @asynccontextmanager
    async def stream(
        self, prompt: Prompt | Continuation, **options: Unpack[Options]
    ) -> AsyncIterator[Stream]:
        """Generate from *prompt* for as long as the ``async with`` stays open.

        The prompt is text, token ids, messages, a list of several of these, or a continuation.

        Cancellation:
            Entering is a checkpoint. Leaving by any route stops the relay and the generation,
            then waits, shielded, until no step is using the request's KV blocks. Once the
            ``async with`` is over, the request holds nothing.

        Raises:
            InvalidRequestError: On entry; `RequestTooLargeError` if the prompt could never fit.
            OverloadedError: On entry, if the queue or the buffers are full, unless it has
                ``wait_for_room``. Later, only if its grammar needs memory that is all held by
                requests that wait for more.
            RuntimeClosedError: On entry or later.
            DeadlineError, StalledError, GenerationError: When the runtime ends the request, it
                cancels the code inside the ``async with``, which then raises the cause.
        """
        values = given(options)
        request_id = _request_log.request_id(values.pop("request_id", None))
        with self._ledger.open(request_id) as entry:
            stream_options = take_stream_options(values, request_id, self._settings)
            request = Request(
                self._engine,
                self._tiers,
                self._tokenizer,
                self._grammars,
                self._images,
                stream_options,
                entry,
            )
            opening = partial(self._open, request, prompt, values)
            line, waits = self._admission.line, stream_options.wait_for_room
            with request.scope():
                async with line.enter(request, opening) if waits else opening() as stream:
                    yield stream

    async def generate(self, prompt: Prompt | Continuation, **options: Unpack[Options]) -> Reply:
        """Return the whole reply. Cancellation and errors are as for `stream`."""
        return await read_whole_reply(self.stream(prompt, **options))

    async def embed(
        self,
        texts: str | Sequence[int] | Sequence[str | Sequence[int]],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool | int = False,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Embeddings:
        """Return a vector for each text. A text is a string, or token ids to use as they are.

        Args:
            dimensions: How many of each vector's first numbers to keep.
            prompt_name: Which of the model's prompts to put before each string, such as "query".
            truncate: Whether to keep the start of a text that is too long, and not refuse it. A
                number also lowers the limit to that many tokens.

        Cancellation:
            The model stops within a layer. Once this is over, the request holds nothing.

        Raises:
            InvalidRequestError: Also without an embedding model; `RequestTooLargeError` if a text
                is too long.
            OverloadedError, RuntimeClosedError, DeadlineError, GenerationError: As for `stream`.
        """
        read = partial(self._encoders.texts_to_embed, texts, truncate, prompt_name, dimensions)
        vectors, usage = await self._encode(read, timeout, request_id)
        return Embeddings(vectors=vectors, usage=usage)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        truncate: bool | int = False,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Ranking:
        """Score how well each document answers *query*. The rest is as for `embed`."""
        read = partial(self._encoders.texts_to_rank, query, documents, truncate)
        results, usage = await self._encode(read, timeout, request_id)
        scores = [result[0] for result in results]
        order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        return Ranking(scores=scores, order=order, usage=usage)

    async def prepare(self, prompt: Prompt, **options: Unpack[Options]) -> Continuation:
        """Check and tokenize a request, and return the start of its reply. Nothing is computed."""
        values = given(options)
        for name in values.keys() & attrs.fields_dict(StreamOptions):
            raise TypeError(f"{name} belongs to one stream; pass it to stream(), not to prepare()")
        self._admission.check_accepting()
        with self._buffers.open_account() as account, self._deadline(math.inf):
            start = await self._prompts.read(prompt, values, account)
            if constraint := start._options.constraint:
                with (await self._grammars.accept(constraint, account)).open_slot() as slot:
                    await slot.compile(())
        return start

    async def tokenize(
        self, prompt: str | Sequence[Message], **options: Unpack[Options]
    ) -> list[int]:
        """The tokens that `stream` would start from. They may be more than the context holds."""
        values = given(options)
        with self._deadline(check_timeout("timeout", values.get("timeout", math.inf))):
            return await self._prompts.tokenize(prompt, values)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of these tokens, with control tokens spelled out."""
        return self._prompts.detokenize(token_ids)

    def conversation(
        self,
        system: str | None = None,
        transcript: Sequence[Message] = (),
        **options: Unpack[Options],
    ) -> Conversation:
        """Start a chat, or go on from *transcript*. The options are the defaults of every turn."""
        return Conversation(self, system, transcript, options)

    def statistics(self) -> Statistics:
        blocks = self._cache.statistics()
        num_open = self._admission.count_states()
        return Statistics(
            requests=RequestStatistics(
                running=num_open["running"],
                waiting=num_open["waiting"],
                paused=num_open["paused"],
                completed=self._ledger.count("completed"),
                cancelled=self._ledger.count("cancelled"),
                failed=self._ledger.count("failed"),
                rejected=self._ledger.count("rejected"),
            ),
            blocks=blocks,
            memory=MemoryStatistics(
                budget_bytes=self._division.budget,
                cached_bytes=blocks.cached * self._division.block_bytes + self._cache.tails.used,
                reserved_bytes=self._buffers.used
                + self._buffers.yielding
                + self._workspace.used
                + self._encoders.runner.used
                + self._images.used,
                rss_bytes=resident_bytes(),
            ),
            tokens=self._engine.scheduler.token_statistics(),
        )

    def clear_cache(self) -> int:
        """Forget every cached prefix, and return how many blocks that freed at once.

        Open requests go on unharmed, and their blocks are not cached when they end. This
        model's blocks in the lower tiers are deleted in the background, and never read meanwhile.
        """
        self._tiers.clear()
        self._engine.wake()
        return self._cache.clear()

    async def drain(self, timeout: float) -> None:
        """Refuse new requests, give open ones *timeout* seconds, and then interrupt the rest.

        The lower tiers get what is left of that time to store the cached blocks.
        """
        self._admission.is_accepting = False
        self._tiers.hurry()
        with trio.move_on_after(timeout):
            await self._admission.wait_until_empty()
            await self._tiers.flush()
        self._admission.interrupt_all(
            RuntimeClosedError("the server shut down before the reply was whole")
        )

    def reserve(
        self, size: int, *, give_way: Callable[[], None] | None = None
    ) -> AbstractContextManager[Reservation]:
        """Count *size* bytes of the caller's own against the memory budget, inside a ``with``.

        With *give_way*, the reservation only uses memory that nobody else needs. When somebody
        does, the function is called until there is room, and must shrink it each time.

        Raises:
            OverloadedError: On entry, if they don't fit now.
        """
        return self._buffers.reserve(size, give_way)

    async def start_task(self, function: Callable[..., Awaitable[object]], *args: object) -> Any:
        """Start a front end's task, as `trio.Nursery.start` does. Closing the runtime cancels it.

        It is for what must outlive the request that made it. An error in it closes the runtime.

        Raises:
            RuntimeClosedError: If the runtime has closed.
        """

        async def run(task_status: trio.TaskStatus[Any]) -> None:
            # The caller's context variables could keep a whole request alive.
            trio.lowlevel.current_task().context = contextvars.Context()
            await function(*args, task_status=task_status)

        if self._nursery is None:
            raise RuntimeClosedError("the runtime has closed")
        return await self._nursery.start(run)

    def record_rejection(
        self, error: TrioletError | trio.Cancelled, *, request_id: str | None = None
    ) -> None:
        """Count and log a request that a front end refused before it got to `stream`.

        With `trio.Cancelled`, it is one whose client left before then.
        """
        with self._ledger.open(_request_log.request_id(request_id)) as entry:
            entry.close(error)

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        """Run the engine. If it dies, the ``async with`` is cancelled and raises the cause."""

        async def run_engine() -> None:
            try:
                await self._engine.run()
            except Exception as error:
                self._admission.interrupt_all(GenerationError(f"the engine died: {error!r}"))
                raise

        with unwrap_lone_exception():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(run_engine)
                nursery.start_soon(self._encoders.runner.run)
                self._tiers.start(nursery)
                self._nursery = nursery
                try:
                    yield
                    if self._admission.is_accepting:
                        self._admission.interrupt_all(RuntimeClosedError("the runtime has closed"))
                        with trio.move_on_after(CLOSING_SECONDS):
                            await self._tiers.flush()
                finally:
                    self._admission.interrupt_all(RuntimeClosedError("the runtime has closed"))
                    self._nursery = None
                    nursery.cancel_scope.cancel()

    @asynccontextmanager
    async def _open(
        self, request: Request, prompt: Prompt | Continuation, options: Mapping[str, Any]
    ) -> AsyncIterator[Stream]:
        with self._admission.admit(request) as account:
            await trio.lowlevel.checkpoint()
            start = await self._prompts.read(prompt, options, account)
            async with request.open(start, self.limits.max_context, account) as stream:
                yield stream

    async def _encode(
        self, read: Callable[[], Texts], timeout: float | None, request_id: str | None
    ) -> tuple[list[Floats], Usage]:
        with self._ledger.open(_request_log.request_id(request_id)) as entry:
            timeout = check_timeout("timeout", math.inf if timeout is None else timeout)
            timeout = min(timeout, self._settings.request_timeout)
            texts = read()
            request = EncodingRequest(self._encoders.runner, self._workspace, entry, timeout)
            with self._admission.admit(request) as account:
                return await request.run(texts, account)

    @contextmanager
    def _deadline(self, timeout: float) -> Iterator[None]:
        """Limit the time of a call that only prepares a prompt."""
        timeout = min(timeout, self._settings.request_timeout)
        with trio.move_on_after(timeout) as scope:
            yield
        if scope.cancelled_caught:
            raise DeadlineError(f"the prompt was not ready after {timeout:g} s")
