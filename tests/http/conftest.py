import logging

import pytest

from tests.http.clients import open_fake_site


@pytest.fixture
async def site(caplog):
    """A server on the fake model, which must log no error."""
    async with open_fake_site() as site:
        yield site
    assert [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR] == []
