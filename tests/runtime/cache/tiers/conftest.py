import pytest

from tests.runtime.cache.tiers.parts import running_valkey


@pytest.fixture
def valkey():
    with running_valkey() as server:
        yield server


@pytest.fixture(params=["disk", "valkey"])
def place(request, tmp_path):
    """The settings of each tier in turn."""
    if request.param == "disk":
        return {"cache_dir": tmp_path}
    return {"cache_url": request.getfixturevalue("valkey").url}
