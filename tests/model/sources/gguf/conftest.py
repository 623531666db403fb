import pytest

from tests.checkpoints import make_tiny_checkpoint


@pytest.fixture
def folder(tmp_path):
    """Its vocabulary is large enough to have some merges."""
    return make_tiny_checkpoint(tmp_path / "model", vocab_size=300)
