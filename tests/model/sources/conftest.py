import pytest

from tests.checkpoints import make_tiny_checkpoint


@pytest.fixture
def folder(tmp_path):
    return make_tiny_checkpoint(tmp_path / "model", vocab_size=100)
