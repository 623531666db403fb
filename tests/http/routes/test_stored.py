"""Stored responses: how they are used again, and how their memory comes back."""

import json
from contextlib import ExitStack, suppress

import openai.types.responses
import pytest
import trio

from tests.fakes import open_fake_runtime
from tests.http.clients import HI, encode, eventually, open_fake_site
from tests.http.dialects.wire import RESPONSES, ask, call_of, prompt_of, validate
from triolet import OverloadedError
from triolet._units import MIB
from triolet.http._routes._stored import ResponseStore

TOOLS = {"tools": [{"type": "function", "name": "add"}]}
WORK = f"<think>Hm.</think>Adding.{call_of('add', a=1)}"


async def create(site, body, says="OK", **headers):
    response = await ask(site, RESPONSES, body, says=says, **headers)
    return response.data[-1]["response"] if body.get("stream") else response.json


async def status_of(site, response):
    return (await site.ask("GET", f"{RESPONSES}/{response['id']}")).status


def reserved(runtime):
    return runtime.statistics().memory.reserved_bytes


@pytest.mark.parametrize("stream", [False, True])
async def test_references_give_the_prompt_of_the_whole_history(site, stream):
    first = await create(
        site, TOOLS | {"input": "Hi", "instructions": "Old.", "stream": stream}, WORK
    )
    call_id = first["output"][-1]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "2"}
    history = [*HI, *first["output"], result]
    expected = await prompt_of(site, RESPONSES, TOOLS | {"input": history})
    for kind in {"type": "item_reference"}, {}:
        references = [kind | {"id": item["id"]} for item in first["output"]]
        body = TOOLS | {"input": [*HI, *references, result]}
        assert await prompt_of(site, RESPONSES, body) == expected
    chained = TOOLS | {"previous_response_id": first["id"], "input": [result]}
    assert await prompt_of(site, RESPONSES, chained) == expected

    second = await create(site, chained)
    assert second["previous_response_id"] == first["id"]
    assert (await site.ask("DELETE", f"{RESPONSES}/{first['id']}")).json["deleted"]
    third = await prompt_of(site, RESPONSES, {"previous_response_id": second["id"], "input": "Hi"})
    assert third == await prompt_of(site, RESPONSES, {"input": [*history, *second["output"], *HI]})


@pytest.mark.parametrize("stream", [False, True])
async def test_get_gives_the_response_and_delete_gives_back_its_memory(site, stream):
    body = TOOLS | {"input": "é", "metadata": {"a": "b" * 40_000}, "stream": stream}
    response = await create(site, body, WORK)
    path = f"{RESPONSES}/{response['id']}"
    shown = (await site.ask("GET", path)).json
    assert shown == response
    assert validate(openai.types.responses.Response, shown).output_text == "Adding."
    assert (await site.ask("GET", f"{path}?stream=true")).status == 400
    assert [(await site.ask("DELETE", path)).status for _ in range(2)] == [200, 404]
    await site.wait_until_empty()


@pytest.mark.parametrize("how", ["store", "ttl", "expired"])
async def test_what_is_not_stored_holds_nothing_and_gets_a_clear_404(how):
    ttl = {"ttl": 0, "expired": 0.05}.get(how)
    async with open_fake_site(access={"response_ttl": ttl}) as site:
        response = await create(site, {"input": "Hi", "store": how != "store"})
        assert response["store"] == (how == "expired")
        await site.wait_until_empty()
        assert await status_of(site, response) == 404
        item_id = response["output"][0]["id"]
        for body, param, missing in [
            ({"previous_response_id": response["id"]}, "previous_response_id", response["id"]),
            ({"input": [*HI, {"type": "item_reference", "id": item_id}]}, "input[1]", item_id),
        ]:
            error = (await ask(site, RESPONSES, body, status=404)).error
            assert (error["param"], f"'{missing}' is not stored" in error["message"]) == (
                param,
                True,
            )
        assert site.requests.rejected == 2


@pytest.mark.parametrize("how", ["left", "cut"])
async def test_a_reply_that_is_not_whole_is_not_stored(site, how):
    async with site.connect(encode("POST", RESPONSES, {"input": "Hi", "stream": True})) as client:
        await client.head()
        await client.until_events(5)
        if how == "cut":
            await site.runtime.drain(0)
            await client.rest()
    await site.wait_until_empty()
    assert await status_of(site, client.response.data[0]["response"]) == 404


async def test_a_client_can_not_choose_an_id_to_replace_anothers_response(site):
    first = await create(site, {"input": "Hi"}, "One", x_request_id="same")
    second = await create(site, {"input": "Hi"}, "Two", x_request_id="same")
    assert "same" not in first["id"] != second["id"]
    assert (await site.ask("GET", f"{RESPONSES}/{first['id']}")).json == first


async def test_references_can_not_multiply_a_body_past_its_limit():
    async with open_fake_site(buffer_bytes=14 * MIB, seconds_per_layer=0) as site:
        [item] = (await create(site, {"input": "Hi"}, "x" * 500))["output"]
        body = {"input": [{"id": item["id"]}] * 5000}
        error = (await ask(site, RESPONSES, body, status=400)).error
        assert (error["param"], "of stored items" in error["message"]) == ("input", True)


async def test_a_request_gets_the_memory_of_stored_responses():
    def padded(number):
        return {"input": [HI[0] | {"ignored": str(number) * 900_000}]}

    async with open_fake_site(buffer_bytes=14 * MIB) as site:
        responses = [await create(site, padded(number)) for number in range(7)]
        await eventually(lambda: 6 * MIB < reserved(site.runtime) < 7 * MIB)
        with site.runtime.reserve(3 * MIB):
            await create(site, padded(7) | {"store": False})
        statuses = [await status_of(site, each) for each in responses]
        assert statuses == sorted(statuses, reverse=True)
        assert (statuses[0], statuses[-1]) == (404, 200)


def response_of(name, size=0):
    return {"id": name, "output": [{"text": name * size}]}


async def test_a_response_expires_after_its_last_use_with_nobody_asking(autojump_clock):
    async with open_fake_runtime() as runtime:
        store = ResponseStore(runtime, 60)
        for name in "ab":
            await store.keep(response_of(name, 100_000), HI)
        await trio.sleep(59)
        assert json.loads(b"".join(store.find("a").to_json())) == response_of("a", 100_000)
        await trio.sleep(2)
        assert 100_000 < reserved(runtime) < 200_000
        await trio.sleep(59)
        assert (reserved(runtime), store.find("a")) == (0, None)


async def test_the_turns_of_one_conversation_share_their_history():
    async with open_fake_runtime() as runtime:
        store, history = ResponseStore(runtime, 60), []
        for turn in range(50):
            history.append({"content": f"{turn:02}" * 5000})
            await store.keep(response_of(str(turn)) | {"tools": "x" * 10_000}, history)
        assert 500_000 < reserved(runtime) < 700_000
    assert reserved(runtime) == 0


async def test_the_store_takes_half_at_most_and_never_gets_a_reservation_refused():
    def fill(runtime):
        """Return how many small reservations fit at once."""
        count = 0
        with ExitStack() as held, suppress(OverloadedError):
            while True:
                held.enter_context(runtime.reserve(10_000))
                assert reserved(runtime) <= 4 * MIB
                count += 1
        return count

    async with open_fake_runtime(buffer_bytes=4 * MIB) as runtime:
        store, num_when_empty = ResponseStore(runtime, 60), fill(runtime)
        for name in "abcdefgh":
            await store.keep(response_of(name, 500_000), HI)
        await store.keep(response_of("z", 2 * MIB), HI)
        assert [name for name in "abcdefghz" if store.find(name)] == list("efgh")
        assert fill(runtime) == num_when_empty
        assert reserved(runtime) == 0
