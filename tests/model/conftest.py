import pytest

from tests.checkpoints import make_tiny_checkpoint
from tests.model.steps import ODD_CONFIG


@pytest.fixture(scope="session")
def odd_checkpoint(tmp_path_factory):
    return make_tiny_checkpoint(tmp_path_factory.mktemp("odd"), **ODD_CONFIG)
