import pytest

from tests.checkpoints import make_tiny_checkpoint
from tests.model.sources.hub import running_hub


@pytest.fixture
def folder(tmp_path):
    return make_tiny_checkpoint(tmp_path / "model", vocab_size=100)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with running_hub(folder, tmp_path, monkeypatch) as hub:
        yield hub
