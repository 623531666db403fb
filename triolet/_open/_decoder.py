"""Wires a language model to a runtime, with its draft model, its encoders and its tiers."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import closing

import attrs

from triolet._errors import InvalidRequestError, StartupError
from triolet._open._encoders import EncoderPlan
from triolet._open._startup import Startup
from triolet._protocol import Model
from triolet._settings import RuntimeSettings
from triolet._system._cgroups import usable_cores
from triolet._system._memory import trim_heap
from triolet.model._drafting._loading import open_draft_checkpoint
from triolet.model._drafting._model import DraftedModel
from triolet.model._drafting._states import count_state_blocks
from triolet.model._encoders.vision._loading import open_tower
from triolet.model._identity import identify
from triolet.model._load import (
    Compute,
    LoadedModel,
    estimate_bytes,
    estimate_pool_bytes,
    load_model,
)
from triolet.model._sources._checkpoint import Checkpoint
from triolet.model._text._loading import load_text
from triolet.model._text.templates._images import Placeholder
from triolet.runtime._budget import _division
from triolet.runtime._cache.tiers._tiers import Storage, estimate_staging_bytes, open_storage
from triolet.runtime._engine._worker import ThreadWorker
from triolet.runtime._input._options import read_sampling
from triolet.runtime._runtime import Runtime

logger = logging.getLogger("triolet")


class DecoderPlan:
    """A language model and all that is served beside it, checked but with no weight read yet."""

    def __init__(self, name: str, checkpoint: Checkpoint, settings: RuntimeSettings) -> None:
        self._name, self._checkpoint, self._settings = name, checkpoint, settings
        self._max_context = max_context = checkpoint.outline.max_context
        compute = Compute(
            device=settings.device,
            dtype=settings.dtype,
            threads=settings.threads,
            backend=settings.backend,
            quantize=settings.quantize,
            gpu_memory_budget=settings.gpu_memory_budget,
        )
        # An image that filled the context would leave no room for a question and its reply.
        max_image_tokens = min(settings.max_image_tokens, max_context * 3 // 4)
        tower = open_tower(checkpoint, compute, max_image_tokens)
        if tower and compute.gpu_memory_budget:
            rest = max(1, compute.gpu_memory_budget - tower.device_bytes)
            compute = attrs.evolve(compute, gpu_memory_budget=rest)
        self._compute = compute
        placeholder = Placeholder(tower.placeholder, tower.image_token) if tower else None
        self._tokenizer, self._defaults = load_text(checkpoint, settings.chat_template, placeholder)
        self._check_defaults()
        self._draft = None
        if draft_name := settings.draft_model:
            self._draft = open_draft_checkpoint(draft_name, checkpoint, self._tokenizer, compute)
        self._encoders = EncoderPlan.beside_model(settings, tower)

    def least_budget(self) -> int:
        """Estimate what the runtime will add to the process, with no room for a KV pool."""
        to_load = estimate_bytes(self._checkpoint, self._compute) + self._encoders.estimate_bytes()
        if self._draft:
            to_load += self._draft.estimate_bytes()
        return _division.least_budget(to_load, self._max_context, self._encoders.image_chore_bytes)

    def load(self, startup: Startup) -> Callable[[], Runtime]:
        budget = self._settle_budget(startup)
        loaded, check_cancelled = startup.loaded, startup.check_cancelled
        loaded.callback(trim_heap)
        encoders = self._encoders.load(startup)  # First, since a GPU's pool takes what is left.
        model = load_model(self._checkpoint, self._compute, check_cancelled)
        models = [loaded.enter_context(closing(model))]
        if self._draft:
            models.append(loaded.enter_context(closing(self._draft.load(check_cancelled))))
        storage = self._open_storage(model, startup)
        weight_bytes = sum(each.weight_bytes for each in models) if model.pool_on_host else 0
        weight_bytes += self._encoders.weight_bytes
        # The rest of a program that embeds the runtime may have shrunk meanwhile.
        resident = max(startup.measure_held(), weight_bytes)
        division = self._divide(budget, resident + storage.staging_bytes, models)
        served = self._allocate(division.num_blocks, *models)
        self._log(division, weight_bytes)
        return lambda: Runtime(
            name=self._name,
            model=served,
            worker=ThreadWorker(startup.thread, served),
            tokenizer=self._tokenizer,
            defaults=self._defaults,
            max_context=self._max_context,
            division=division,
            settings=self._settings,
            storage=storage,
            encoders=encoders,
        )

    def _check_defaults(self) -> None:
        try:
            read_sampling(self._defaults, self._tokenizer.vocab_size)
        except InvalidRequestError as error:
            is_gguf = self._checkpoint.gguf_metadata is not None
            origin = f"the metadata of {self._name}" if is_gguf else "generation_config.json"
            raise StartupError(f"{origin} is wrong: {error}") from None

    def _settle_budget(self, startup: Startup) -> int:
        """Go by estimates, so that too small a budget is refused before it has been exceeded."""
        num_tokens = min(self._max_context, _division.USEFUL_TOKENS)
        pool_bytes = estimate_pool_bytes(self._checkpoint, self._compute, num_tokens)
        if self._draft:
            pool_bytes += self._draft.estimate_pool_bytes(num_tokens)
        to_add = self.least_budget()  # First, since estimating may import a library.
        held = startup.measure_held()
        needed = held + to_add
        staging_bytes = estimate_staging_bytes(self._settings)
        enough = _division.enough_budget(needed + staging_bytes, pool_bytes)
        return startup.settle_budget(held=held, needed=needed, enough=enough)

    def _open_storage(self, model: LoadedModel, startup: Startup) -> Storage:
        settings = self._settings
        if not (settings.cache_dir or settings.cache_url):
            return Storage()
        identity = identify(self._checkpoint, model, startup.check_cancelled)
        is_crowded = model.pool_on_host and (settings.threads or math.inf) >= usable_cores()
        return startup.loaded.enter_context(
            open_storage(settings, identity, model.block_bytes, has_spare_core=not is_crowded)
        )

    def _divide(
        self, budget: int, resident: int, models: list[LoadedModel]
    ) -> _division.BudgetDivision:
        """The first of the models is the served one, and a second is its draft model."""
        model, settings = models[0], self._settings
        not_yet_resident = self._encoders.working_bytes
        not_yet_resident += sum(each.transient_bytes for each in models)
        not_yet_resident += sum(count_state_blocks(each) * each.block_bytes for each in models[1:])
        return _division.divide(
            budget,
            resident=resident + not_yet_resident,
            block_bytes=sum(each.block_bytes for each in models),
            device_blocks=None if model.pool_on_host else model.max_blocks,
            max_context=self._max_context,
            max_requests=settings.max_running + settings.max_waiting,
            blocks_per_state=model.blocks_per_state,
            image_chore_bytes=self._encoders.image_chore_bytes,
        )

    def _allocate(
        self, num_blocks: int, model: LoadedModel, draft: LoadedModel | None = None
    ) -> Model:
        """Give the models their pools, and return them as the one that the runtime drives."""
        model.allocate(num_blocks)
        logger.info("loaded %s: %s", self._name, model.description)
        if draft is None or self._draft is None:
            return model
        draft.allocate(num_blocks + count_state_blocks(draft))
        logger.info("loaded the draft model %s: %s", self._settings.draft_model, draft.description)
        return DraftedModel(model, draft, self._draft.limits)

    def _log(self, division: _division.BudgetDivision, weight_bytes: int) -> None:
        self._tokenizer.log_format()
        logger.info("%s", division.describe(weight_bytes))
        if division.pool_tokens < self._max_context:
            message = "the budget limits the context to %d of the model's %d tokens"
            logger.warning(message, division.pool_tokens, self._max_context)
