"""Wires a model to a runtime."""

from __future__ import annotations

import os
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager

import trio

from triolet._blame import blaming_keywords
from triolet._open._startup import Startup
from triolet._settings import DEFAULT_MODEL, RuntimeSettings
from triolet._system._memory import resident_bytes
from triolet.runtime._engine._worker import ModelThread
from triolet.runtime._runtime import Runtime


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

    startup = Startup(settings, baseline, thread, loaded, check_cancelled)
    with thread.running():
        try:
            await trio.lowlevel.checkpoint()
            make_runtime = await thread.call(
                lambda: _load(name, startup),
                hurry=cancelled.set,
            )
            runtime = make_runtime()
            async with runtime._running():
                yield runtime
        finally:
            with trio.CancelScope(shield=True):
                await thread.call(loaded.close)


def _load(name: str, startup: Startup) -> Callable[[], Runtime]:
    """Do all that blocks, on the model's thread. The result is to be called on Trio's."""
    # Imported here, so that `import triolet` is quick and these count against the budget.
    from triolet._open._plans import make_plan, open_model

    settings = startup.settings
    return make_plan(name, open_model(name, settings), settings).load(startup)
