import gc
import weakref

import pytest

from tests.server.clients import ENDLESS, encode, eventually, open_fake_site
from triolet.http._exchange import Exchange


@pytest.mark.parametrize("how", ["read", "close", "reset", "half-close", "mid-body"])
@pytest.mark.parametrize("stream", [True, False])
async def test_a_request_is_freed_without_the_collector(how, stream):
    """What waits for the collector is no longer counted, and can be a whole body."""
    body = ENDLESS | {"stream": stream} | ({"max_tokens": 2} if how == "read" else {})
    request = encode("POST", "/v1/completions", body, connection="close")

    def exchanges():
        return [weakref.ref(each) for each in gc.get_objects() if type(each) is Exchange]

    async with open_fake_site() as site:
        gc.collect()
        gc.disable()
        try:
            async with site.connect(request[:-1]) as client:
                await eventually(exchanges)
                [exchange] = exchanges()
                if how != "mid-body":
                    await client.send(request[-1:])
                    await eventually(lambda: site.runtime.statistics().tokens.generated)
                    await (client.read() if how == "read" else client.leave(how))
            await site.wait_until_empty()
            await eventually(lambda: exchange() is None, seconds=2)
        finally:
            gc.enable()
