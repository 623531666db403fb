"""Wires the encoders to a runtime: an embedding model, a rerank model, and a vision tower."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from triolet._errors import StartupError
from triolet._open._startup import Startup
from triolet._settings import RuntimeSettings, flag
from triolet._system._cgroups import usable_cores
from triolet._system._memory import trim_heap
from triolet.runtime._budget import _division
from triolet.runtime._cache._tails import TAIL_BYTES
from triolet.runtime._encoding._no_decoder import NoDecoder
from triolet.runtime._encoding._passes import PassRunner, working_bytes
from triolet.runtime._encoding._request import Encoders
from triolet.runtime._engine._worker import ThreadWorker
from triolet.runtime._images._feeding import MAX_OPEN_IMAGES
from triolet.runtime._runtime import Runtime

if TYPE_CHECKING:
    from triolet.model._encoders._loading import EncoderCheckpoint
    from triolet.model._encoders.vision._checkpoint import TowerCheckpoint
    from triolet.model._sources._purpose import Purpose

logger = logging.getLogger("triolet")

# For each setting that only a language model can follow, the values that ask nothing of it.
_HARMLESS = {
    "device": ("auto", "cpu"),
    "dtype": ("auto", "float32"),
    "backend": ("auto", "transformers"),
    "quantize": (None,),
    "draft_model": (None,),
}


@attrs.frozen
class EncoderPlan:
    """The encoders that a runtime will have, before their weights are read."""

    checkpoints: list[EncoderCheckpoint]
    _settings: RuntimeSettings
    _own_purpose: Purpose | None = None  # That of the runtime's own model, if it is an encoder.
    _tower: TowerCheckpoint | None = None

    @classmethod
    def beside_model(
        cls, settings: RuntimeSettings, tower: TowerCheckpoint | None = None
    ) -> EncoderPlan:
        """Open those that the settings name. Without any, PyTorch is not imported."""
        names: dict[Purpose, str | None] = {
            "embedding": settings.embedding_model,
            "rerank": settings.rerank_model,
        }
        wanted = [(name, purpose) for purpose, name in names.items() if name]
        return cls(
            [_open(name, purpose, settings, None) for name, purpose in wanted],
            settings,
            tower=tower,
        )

    @property
    def weight_bytes(self) -> int:
        return sum(each.weight_bytes for each in self._all)

    @property
    def working_bytes(self) -> int:
        """What passes take, and the pixels and embeddings of images."""
        networks = [each.network for each in self.checkpoints]
        if self._tower is None:
            return working_bytes(networks)
        images = MAX_OPEN_IMAGES * self._tower.image_bytes + TAIL_BYTES
        return working_bytes([*networks, self._tower.tower]) + images

    @property
    def image_chore_bytes(self) -> int:
        return self._tower.chore_bytes if self._tower else 0

    @property
    def _all(self) -> list[EncoderCheckpoint | TowerCheckpoint]:
        return [*self.checkpoints, *filter(None, [self._tower])]

    def estimate_bytes(self) -> int:
        return self.working_bytes + sum(each.estimate_bytes() for each in self._all)

    def load(self, startup: Startup) -> Encoders:
        loaded, check_cancelled = startup.loaded, startup.check_cancelled
        models = {}
        for each in self.checkpoints:
            loaded.callback(each.network.close)
            model = each.load(self._settings.threads or usable_cores(), check_cancelled)
            if each.purpose == self._own_purpose:
                model = attrs.evolve(model, name=self._settings.served_model_name or model.name)
            models[str(each.purpose)] = model
            message = "loaded the %s model %s: %s, texts of up to %d tokens"
            logger.info(message, each.purpose, each.name, each.arithmetic, model.encoder.max_tokens)
        vision = None
        if self._tower is not None:
            loaded.callback(self._tower.close)
            vision = self._tower.load(check_cancelled)
        runner = PassRunner(startup.thread)
        return Encoders(runner, models.get("embedding"), models.get("rerank"), vision)


class LoneEncoderPlan:
    """A runtime whose own model is an encoder, and which therefore has no KV pool."""

    def __init__(self, own: EncoderCheckpoint, settings: RuntimeSettings) -> None:
        self._name, self._max_context = own.name, own.network.max_tokens
        others = EncoderPlan.beside_model(settings).checkpoints
        self._encoders = EncoderPlan([own, *others], settings, own.purpose)

    def least_budget(self) -> int:
        """Estimate what the runtime will add to the process."""
        return _division.least_budget(self._encoders.estimate_bytes(), self._max_context)

    def load(self, startup: Startup) -> Callable[[], Runtime]:
        plan, settings, held = self._encoders, startup.settings, startup.measure_held()
        needed = held + self.least_budget()
        enough = _division.enough_budget(needed)
        budget = startup.settle_budget(held=held, needed=needed, enough=enough)
        startup.loaded.callback(trim_heap)
        encoders = plan.load(startup)
        absent: Any = NoDecoder()
        division = _division.divide(
            budget,
            resident=max(startup.measure_held(), plan.weight_bytes) + plan.working_bytes,
            block_bytes=absent.block_bytes,
            device_blocks=0,
            max_context=self._max_context,
            max_requests=settings.max_running + settings.max_waiting,
        )
        logger.info("%s", division.describe(plan.weight_bytes))
        return lambda: Runtime(
            name=self._name,
            model=absent,
            worker=ThreadWorker(startup.thread, absent),
            tokenizer=absent,
            defaults={},
            max_context=self._max_context,
            division=division,
            settings=settings,
            encoders=encoders,
        )


def open_lone_encoder(name: str, purpose: Purpose, settings: RuntimeSettings) -> EncoderCheckpoint:
    """Open *name*, the runtime's own model, which has turned out to be an encoder."""
    for setting, harmless in (_HARMLESS | {f"{purpose}_model": (None,)}).items():
        if getattr(settings, setting) not in harmless:
            raise StartupError(
                f"{name} is the {purpose} model, and runs on the CPU as it is; leave out "
                f"{flag(setting)}, which needs a language model as MODEL"
            )
    return _open(name, purpose, settings, settings.revision)


def _open(
    name: str, purpose: Purpose, settings: RuntimeSettings, revision: str | None
) -> EncoderCheckpoint:
    from triolet.model._encoders._loading import open_encoder

    return open_encoder(name, purpose, settings.max_context, revision, settings.dtype)
