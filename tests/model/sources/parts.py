"""Shorthands for changing a checkpoint's files, and for seeing it refused."""

import json

import pytest

from triolet._errors import StartupError
from triolet.model._sources._checkpoint import open_checkpoint

NORM = "model.norm.weight"


def refusal(name, **options):
    with pytest.raises(StartupError) as caught:
        open_checkpoint(str(name), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
