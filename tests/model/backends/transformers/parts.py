"""Shorthands for small checkpoints that the transformers back end is to load, or to refuse."""

import pytest

from tests.library_models import save_model, tiny_config
from tests.model.steps import loaded
from triolet._errors import StartupError


def save(folder, model_type, **changes):
    """Write a checkpoint, and return the library's own model of it."""
    return save_model(tiny_config(model_type, **changes), folder)


def falling_back(folder, **compute):
    return loaded(folder, 32, backend="transformers", device="cpu", **compute)


def refusal(folder, **compute):
    with pytest.raises(StartupError) as caught, falling_back(folder, **compute):
        pass
    return str(caught.value)
