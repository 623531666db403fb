"""Wires a model to a runtime."""

from __future__ import annotations

import logging
import math
import os
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, closing
from typing import Any

import attrs
import trio

from triolet._blame import blaming_keywords
from triolet._errors import InvalidRequestError, StartupError
from triolet._open_encoders import EncoderPlan
from triolet._protocol import Model
from triolet._settings import DEFAULT_MODEL, RuntimeSettings
from triolet._system._cgroups import free_bytes, usable_cores
from triolet._system._memory import resident_bytes, trim_heap
from triolet._units import format_size
from triolet.runtime._budget import _division
from triolet.runtime._cache.tiers._tiers import Storage, estimate_staging_bytes, open_storage
from triolet.runtime._encoding._no_decoder import NoDecoder
from triolet.runtime._engine._worker import ModelThread, ThreadWorker
from triolet.runtime._input._options import read_sampling
from triolet.runtime._runtime import Runtime

logger = logging.getLogger("triolet")


def open_runtime(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    revision: str | None = None,
    served_model_name: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    threads: int | None = None,
    backend: str | None = None,
    quantize: str | None = None,
    no_speculate: bool | None = None,
    draft_model: str | os.PathLike[str] | None = None,
    embedding_model: str | os.PathLike[str] | None = None,
    rerank_model: str | os.PathLike[str] | None = None,
    max_image_tokens: int | None = None,
    max_context: int | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    memory_budget: str | int | None = None,
    gpu_memory_budget: str | int | None = None,
    cache_size: str | int | None = None,
    cache_ttl: str | float | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_dir_size: str | int | None = None,
    cache_url: str | None = None,
    cache_timeout: str | float | None = None,
    max_running: int | None = None,
    max_waiting: int | None = None,
    request_timeout: str | float | None = None,
    stall_timeout: str | float | None = None,
) -> AbstractAsyncContextManager[Runtime]:
    """Load *model*, a hub name, a folder or a GGUF file, and use it inside the ``async with``.

    The keywords are the flags of ``triolet serve``, and None means the flag's default. Here
    *memory_budget* bounds what the runtime adds to the process.

    Cancellation:
        Loading stops between tensors; a download or a compilation is waited for. Leaving stops
        the model within a layer and frees it. Streams still open raise `RuntimeClosedError`.

    Raises:
        StartupError: For a bad setting, an unusable checkpoint or too small a budget.
    """
    keywords = dict(locals())
    name = os.fspath(keywords.pop("model"))
    with blaming_keywords():
        return _open_embedded(name, RuntimeSettings(**keywords))


@asynccontextmanager
async def _open_embedded(name: str, settings: RuntimeSettings) -> AsyncIterator[Runtime]:
    with blaming_keywords():
        async with open_with_settings(name, settings, owns_process=False) as runtime:
            yield runtime


@asynccontextmanager
async def open_with_settings(
    name: str, settings: RuntimeSettings, *, owns_process: bool
) -> AsyncIterator[Runtime]:
    """With *owns_process*, the budget also covers what the process held before."""
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "triolet.open_runtime needs Trio; use triolet.asyncio.open_runtime under asyncio, or "
            "triolet.sync.open_runtime with no event loop"
        )
    baseline = 0 if owns_process else resident_bytes()
    thread, loaded, cancelled = ModelThread(), ExitStack(), threading.Event()

    def check_cancelled() -> None:
        if cancelled.is_set():
            raise InterruptedError

    with thread.running():
        try:
            await trio.lowlevel.checkpoint()
            make_runtime = await thread.call(
                lambda: _load(name, settings, baseline, thread, loaded, check_cancelled),
                hurry=cancelled.set,
            )
            runtime = make_runtime()
            async with runtime._running():
                yield runtime
        finally:
            with trio.CancelScope(shield=True):
                await thread.call(loaded.close)


def _load(
    name: str,
    settings: RuntimeSettings,
    baseline: int,
    thread: ModelThread,
    loaded: ExitStack,
    check_cancelled: Callable[[], None],
) -> Callable[[], Runtime]:
    # Imported here, so that `import triolet` is quick and these count against the budget.
    from triolet.model._drafting._loading import open_draft_checkpoint
    from triolet.model._drafting._model import DraftedModel
    from triolet.model._drafting._states import count_state_blocks
    from triolet.model._encoders.vision._loading import open_tower
    from triolet.model._identity import identify
    from triolet.model._load import Compute, estimate_bytes, estimate_pool_bytes, load_model
    from triolet.model._sources._checkpoint import open_checkpoint
    from triolet.model._sources._purpose import NotADecoderError
    from triolet.model._text._loading import load_text
    from triolet.model._text.templates._images import Placeholder

    try:
        checkpoint = open_checkpoint(
            name, settings.max_context, settings.revision, settings.backend
        )
    except NotADecoderError as found:
        plan = EncoderPlan.with_own(name, found.purpose, settings)
        return _load_encoders_alone(plan, settings, baseline, thread, loaded, check_cancelled)
    max_context = checkpoint.outline.max_context
    compute = Compute(
        device=settings.device,
        dtype=settings.dtype,
        threads=settings.threads,
        backend=settings.backend,
        quantize=settings.quantize,
        gpu_memory_budget=settings.gpu_memory_budget,
    )
    # An image that filled the context would leave no room for a question and its reply.
    tower = open_tower(checkpoint, compute, min(settings.max_image_tokens, max_context * 3 // 4))
    if tower and compute.gpu_memory_budget:
        compute = attrs.evolve(
            compute, gpu_memory_budget=max(1, compute.gpu_memory_budget - tower.device_bytes)
        )
    placeholder = Placeholder(tower.placeholder, tower.image_token) if tower else None
    tokenizer, defaults = load_text(checkpoint, settings.chat_template, placeholder)
    try:
        read_sampling(defaults, tokenizer.vocab_size)
    except InvalidRequestError as error:
        origin = f"the metadata of {name}" if checkpoint.gguf_metadata else "generation_config.json"
        raise StartupError(f"{origin} is wrong: {error}") from None
    draft = None
    if settings.draft_model:
        draft = open_draft_checkpoint(settings.draft_model, checkpoint, tokenizer, compute)
    plan = EncoderPlan.beside_model(settings, tower)
    trim_heap()
    to_load = estimate_bytes(checkpoint, compute) + (draft.estimate_bytes() if draft else 0)
    to_load += plan.estimate_bytes()
    held = max(0, resident_bytes() - baseline)
    needed = _division.least_budget(held + to_load, max_context, plan.image_chore_bytes)
    num_tokens = min(max_context, _division.USEFUL_TOKENS)
    pool_bytes = estimate_pool_bytes(checkpoint, compute, num_tokens)
    pool_bytes += draft.estimate_pool_bytes(num_tokens) if draft else 0
    enough = _division.enough_budget(needed + estimate_staging_bytes(settings), pool_bytes)
    budget = _settle_budget(settings.memory_budget, needed, enough, held)

    loaded.callback(trim_heap)
    encoders = plan.load(thread, loaded, check_cancelled)  # First, as a GPU's pool takes the rest.
    model = loaded.enter_context(closing(load_model(checkpoint, compute, check_cancelled)))
    models = [model]
    if draft:
        models.append(loaded.enter_context(closing(draft.load(check_cancelled))))
    storage = Storage()
    if settings.cache_dir or settings.cache_url:
        identity = identify(checkpoint, model, check_cancelled)
        is_crowded = model.pool_on_host and (settings.threads or math.inf) >= usable_cores()
        storage = loaded.enter_context(
            open_storage(settings, identity, model.block_bytes, has_spare_core=not is_crowded)
        )
    trim_heap()
    host_weights = sum(each.weight_bytes for each in models) if model.pool_on_host else 0
    host_weights += plan.weight_bytes
    not_yet_resident = sum(each.transient_bytes for each in models) + storage.staging_bytes
    not_yet_resident += plan.working_bytes
    not_yet_resident += sum(count_state_blocks(each) * each.block_bytes for each in models[1:])
    division = _division.divide(
        budget,
        # The rest of an embedding program may have shrunk meanwhile.
        resident=max(resident_bytes() - baseline, host_weights) + not_yet_resident,
        block_bytes=sum(each.block_bytes for each in models),
        device_blocks=None if model.pool_on_host else model.max_blocks,
        max_context=max_context,
        max_requests=settings.max_running + settings.max_waiting,
        blocks_per_state=model.blocks_per_state,
        image_chore_bytes=plan.image_chore_bytes,
    )
    model.allocate(division.num_blocks)
    logger.info("loaded %s: %s", name, model.description)
    served: Model = model
    if draft:
        models[1].allocate(division.num_blocks + count_state_blocks(models[1]))
        served = DraftedModel(model, models[1], draft.limits)
        logger.info("loaded the draft model %s: %s", settings.draft_model, models[1].description)
    tokenizer.log_format()
    logger.info("%s", division.describe(host_weights))
    if (pool_tokens := division.pool_tokens) < max_context:
        logger.warning(
            "the budget limits the context to %d of the model's %d tokens", pool_tokens, max_context
        )
    return lambda: Runtime(
        name=name,
        model=served,
        worker=ThreadWorker(thread, served),
        tokenizer=tokenizer,
        defaults=defaults,
        max_context=max_context,
        division=division,
        settings=settings,
        storage=storage,
        encoders=encoders,
    )


def _load_encoders_alone(
    plan: EncoderPlan,
    settings: RuntimeSettings,
    baseline: int,
    thread: ModelThread,
    loaded: ExitStack,
    check_cancelled: Callable[[], None],
) -> Callable[[], Runtime]:
    """Load a runtime whose own model is an encoder, and which therefore has no KV pool."""
    own = plan.checkpoints[0]
    max_context = own.network.max_tokens
    trim_heap()
    held = max(0, resident_bytes() - baseline)
    needed = _division.least_budget(held + plan.estimate_bytes(), max_context)
    budget = _settle_budget(settings.memory_budget, needed, _division.enough_budget(needed), held)
    loaded.callback(trim_heap)
    encoders = plan.load(thread, loaded, check_cancelled)
    trim_heap()
    absent: Any = NoDecoder()
    division = _division.divide(
        budget,
        resident=max(resident_bytes() - baseline, plan.weight_bytes) + plan.working_bytes,
        block_bytes=absent.block_bytes,
        device_blocks=0,
        max_context=max_context,
        max_requests=settings.max_running + settings.max_waiting,
    )
    logger.info("%s", division.describe(plan.weight_bytes))
    return lambda: Runtime(
        name=own.name,
        model=absent,
        worker=ThreadWorker(thread, absent),
        tokenizer=absent,
        defaults={},
        max_context=max_context,
        division=division,
        settings=settings,
        encoders=encoders,
    )


def _settle_budget(asked: int | None, needed: int, enough: int, held: int) -> int:
    """*needed* is the least that may do, and *enough* is what to advise."""
    possible = held + free_bytes()
    if asked is None:
        if possible < needed:
            raise StartupError(
                f"this model needs {format_size(needed)}, but the machine or its cgroup has only "
                f"{format_size(possible)} free; free some, or choose a smaller model"
            )
        return needed + (possible - needed) // 2
    if asked < needed:
        raise _division.too_small(asked, enough)
    if asked > possible:
        logger.warning(
            "the memory budget of %s is more than the %s that is free",
            format_size(asked),
            format_size(possible),
        )
    return asked
