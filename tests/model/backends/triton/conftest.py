import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def small_checkpoint(tmp_path_factory):
    from tests.model.backends.triton.models import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("small"), "llama3", num_key_value_heads=1)


@pytest.fixture(scope="session")
def hybrid_checkpoint(tmp_path_factory):
    from tests.model.backends.triton.models import SMALL_HYBRID, save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3.5", **SMALL_HYBRID)
