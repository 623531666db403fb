"""Takes a model's name to a *plan*: all that a runtime will load, checked but not yet read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from triolet._open._decoder import DecoderPlan
from triolet._open._encoders import LoneEncoderPlan, open_lone_encoder
from triolet._settings import RuntimeSettings
from triolet.model._sources._checkpoint import Checkpoint, open_checkpoint
from triolet.model._sources._purpose import NotADecoderError

if TYPE_CHECKING:
    from triolet.model._encoders._loading import EncoderCheckpoint


def open_model(name: str, settings: RuntimeSettings) -> Checkpoint | EncoderCheckpoint:
    """Open the runtime's own model, of either kind. This downloads all that it needs."""
    try:
        return open_checkpoint(name, settings.max_context, settings.revision, settings.backend)
    except NotADecoderError as found:
        return open_lone_encoder(name, found.purpose, settings)


def make_plan(
    name: str, model: Checkpoint | EncoderCheckpoint, settings: RuntimeSettings
) -> DecoderPlan | LoneEncoderPlan:
    """Open all that is served beside *model*, and check that it suits the settings."""
    if isinstance(model, Checkpoint):
        return DecoderPlan(name, model, settings)
    return LoneEncoderPlan(model, settings)
