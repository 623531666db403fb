import os

import hypothesis
import pytest

from tests.checkpoints import REAL_MODEL, make_tiny_checkpoint
from tests.servers import running_server
from triolet.model._backends._choice import _count_cuda_devices

# Two processes run the tests, and threads that spin in one would slow the other down many times.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if not _count_cuda_devices():  # Triton reads this when it is imported, which PyTorch may do.
    os.environ["TRITON_INTERPRET"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return make_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def _real_server():
    with running_server(REAL_MODEL, "--memory-budget", "2GiB") as server:
        yield server


@pytest.fixture
def real_server(_real_server):
    """``triolet serve`` on the real model. Every test must leave it with nothing leased."""
    yield _real_server
    _real_server.wait_until_idle()
    assert "Traceback" not in _real_server.log
