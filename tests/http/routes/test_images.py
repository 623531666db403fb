"""Images in each dialect's own form, and bodies that are as large as a few photos."""

import base64
import functools
import json
import random
import socket
import tracemalloc

import anthropic
import openai
import pytest
import trio

from tests.fake_vision import FakeVision, open_seeing_runtime
from tests.http.clients import HI, encode, eventually, open_fake_site
from tests.http.dialects.test_agents import around, as_question, as_result
from tests.http.dialects.wire import CHAT, MESSAGES, RESPONSES, TEXT, ask, prompt_of
from triolet._units import MIB
from triolet.http import _image_data

BRIEF = {"max_tokens": 4, "max_output_tokens": 4, "temperature": 0}


def photo(seed=0, size=3000):
    """To the fake tower it is an image of three tiles. It begins as a JPEG file does."""
    return b"\xff\xd8\xff" + random.Random(seed).randbytes(1000) * (size // 1000)


def b64(data):
    return base64.b64encode(data).decode()


def url(data, kind="image/jpeg"):
    return f"data:{kind};base64,{b64(data)}"


def source(data):
    return {"type": "base64", "media_type": "image/jpeg", "data": b64(data)}


def part_for(path, data):
    if path == MESSAGES:
        return {"type": "image", "source": source(data)}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url(data), "detail": "auto"}
    return {"type": "image_url", "image_url": {"url": url(data), "detail": "low"}}


@pytest.fixture
async def vision():
    return FakeVision()


@pytest.fixture
async def seeing(vision):
    opener = functools.partial(open_seeing_runtime, vision)
    async with open_fake_site(open_runtime=opener, buffer_bytes=160 * MIB) as site:
        yield site


async def test_the_list_of_models_says_what_each_takes(site, seeing):
    for each, expected in (site, ["text"]), (seeing, ["text", "image"]):
        [model] = (await each.ask("GET", "/v1/models")).json["data"]
        assert model["input_modalities"] == expected


@pytest.mark.parametrize("place", [as_question, as_result])
@pytest.mark.parametrize(
    ("path", "part"),
    [
        *((path, part_for(path, photo())) for path in (CHAT, RESPONSES, MESSAGES)),
        (CHAT, {"type": "image_url", "image_url": url(photo())}),
        (CHAT, {"type": "image_url", "image_url": {"url": b64(photo())}}),
        (CHAT, {"type": "image", "data": b64(photo()), "mimeType": "image/jpeg"}),
        (CHAT, {"type": "file", "file": {"file_data": url(photo())}}),
        (CHAT, {"type": "file", "file": {"file_data": url(photo(), "binary/octet-stream")}}),
        (RESPONSES, {"type": "input_file", "file_data": b64(photo())}),
        (RESPONSES, {"type": "input_file", "file_data": url(photo(), "application/octet-stream")}),
        (MESSAGES, {"type": "image", "source": {"type": "url", "url": url(photo())}}),
        (MESSAGES, {"type": "document", "source": source(photo())}),
        (
            MESSAGES,
            {
                "type": "document",
                "source": {"type": "content", "content": [part_for(MESSAGES, photo())]},
            },
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else value["type"],
)
async def test_an_image_reaches_the_model_in_its_place(seeing, vision, place, path, part):
    prompt = await prompt_of(seeing, path, place(path, around(part)))
    assert vision.decoded == [photo()]
    assert prompt.index("Before.|") < prompt.index("]After.")


async def test_the_sdks_get_the_reply_that_python_gets(seeing):
    base = {"api_key": "none", "max_retries": 0, "base_url": f"http://127.0.0.1:{seeing.port}"}

    def through_sdks(data):
        def chat(path):
            return [{"role": "user", "content": [part_for(path, data)]}]

        with openai.OpenAI(**base | {"base_url": base["base_url"] + "/v1"}) as client:
            first = client.chat.completions.create(model="m", messages=chat(CHAT), **limits)
            second = client.responses.create(
                model="m", input=chat(RESPONSES), max_output_tokens=16, temperature=0
            )
        with anthropic.Anthropic(**base) as client:
            third = client.messages.create(
                model="m", messages=chat(MESSAGES), max_tokens=16, extra_body=limits
            )
            counted = client.messages.count_tokens(model="m", messages=chat(MESSAGES))
        assert counted.input_tokens == first.usage.prompt_tokens > 60
        return {first.choices[0].message.content, second.output_text, third.content[0].text}

    limits, replies = {"max_tokens": 16, "temperature": 0}, set()
    for data in photo(1), photo(2):
        messages = [{"role": "user", "content": [{"type": "image", "image": data}]}]
        async with seeing.runtime.stream(messages, **limits) as stream:
            replies.add(text := "".join([chunk.text async for chunk in stream]))
        assert await trio.to_thread.run_sync(through_sdks, data) == {text}
    assert len(replies) == 2


async def test_tokenize_and_the_browsers_route_take_images(seeing, vision):
    body = as_question(CHAT, [part_for(CHAT, photo())]) | BRIEF
    count = (await seeing.ask("POST", "/tokenize", body)).json["count"]
    assert not vision.decoded
    created = await seeing.ask("POST", "/streams", body)
    *_, done = (await seeing.ask("GET", created.json["url"])).data
    assert (done["usage"]["prompt_tokens"], vision.decoded) == (count, [photo()])


@pytest.mark.parametrize("data", [b"bad", b"1cut"])
@pytest.mark.parametrize(
    ("path", "place", "field"),
    [
        (CHAT, as_question, "messages[0].content[2]"),
        (RESPONSES, as_question, "input[0].content[2]"),
        (RESPONSES, as_result, "input[2].output[2]"),
        (MESSAGES, as_result, "messages[2].content[0].content[2]"),
    ],
)
async def test_an_error_names_the_clients_own_field(seeing, path, place, field, data):
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Hm."}}
    parts = [notes, part_for(path, photo()), part_for(path, data)]
    body = place(path, parts) | {"system": "Look.", "instructions": "Look.", "stream": True}
    error = (await ask(seeing, path, body, status=400)).error
    assert error["message"].startswith(f"{field} is ")
    assert error.get("param", field) == field


async def test_instructions_and_reasoning_take_no_image(seeing):
    """A response repeats its instructions, and no memory is counted for an image in that."""
    parts = [part_for(RESPONSES, photo())]
    for field, body in [
        ("instructions[0]", {"input": HI, "instructions": parts}),
        ("input[1].content[0]", {"input": [*HI, {"type": "reasoning", "content": parts}]}),
    ]:
        assert (await ask(seeing, RESPONSES, body, status=400)).error["param"] == field


async def test_a_tight_budget_lowers_the_limit_and_the_refusal_says_so(vision):
    opener = functools.partial(open_seeing_runtime, vision)
    async with open_fake_site(open_runtime=opener, buffer_bytes=20 * MIB) as site:
        body = as_question(CHAT, [part_for(CHAT, photo(size=4 * MIB))])
        message = (await ask(site, CHAT, body, status=413)).error["message"]
    assert message.endswith("MiB; scale its images down, or raise --memory-budget")


async def test_an_image_may_open_a_failed_tool_result(seeing, vision):
    body = as_result(MESSAGES, [part_for(MESSAGES, photo())])
    body["messages"][-1]["content"][0]["is_error"] = True
    assert "Error: |" in await prompt_of(seeing, MESSAGES, body)


async def test_no_url_is_fetched_and_no_file_is_opened(seeing, vision, tmp_path):
    (file := tmp_path / "photo.jpg").write_bytes(photo())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for link in f"http://127.0.0.1:{listener.getsockname()[1]}/a.jpg", file.as_uri(), str(file):
            for path, part in [
                (CHAT, {"type": "image_url", "image_url": {"url": link}}),
                (CHAT, {"type": "image", "path": link}),
                (CHAT, {"type": "image", "image": link}),
                (CHAT, {"type": "file", "file": {"file_id": link}}),
                (RESPONSES, {"type": "input_image", "image_url": link}),
                (RESPONSES, {"type": "input_image", "file_id": link, "image_url": None}),
                (RESPONSES, {"type": "input_file", "file_url": link}),
                (MESSAGES, {"type": "image", "source": {"type": "url", "url": link}}),
                (MESSAGES, {"type": "image", "source": {"type": "file", "file_id": link}}),
            ]:
                error = (await ask(seeing, path, as_question(path, [part]), status=400)).error
                assert "send the " in error["message"]
                assert "data" in error["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not vision.checked


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (b"%PDF", "application/pdf"),
        (b"RIFF\0\0\0\0WAVE", "application/octet-stream"),
        (b"\0\0\0\x18ftypmp42", "video/mp4"),
    ],
)
async def test_another_file_is_still_a_placeholder_for_an_agent(seeing, start, kind):
    file = {"type": "input_file", "file_data": url(start * 1000, kind)}
    prompt = await prompt_of(seeing, RESPONSES, as_result(RESPONSES, [file]))
    assert "you can only read text and images" in prompt


async def test_a_stored_response_keeps_its_images_once(seeing, vision):
    first = as_result(RESPONSES, [part_for(RESPONSES, photo(size=3 * MIB))]) | BRIEF
    reply = (await ask(seeing, RESPONSES, first)).json
    for seed in (1, 2):
        body = as_question(RESPONSES, [part_for(RESPONSES, photo(seed))]) | BRIEF
        seeing.runtime.clear_cache()
        vision.decoded.clear()
        reply = (await ask(seeing, RESPONSES, body | {"previous_response_id": reply["id"]})).json
    assert vision.decoded == [photo(size=3 * MIB), photo(1), photo(2)]
    await eventually(lambda: 4 < seeing.runtime.statistics().memory.reserved_bytes / MIB < 4.2)


async def test_a_stored_conversation_may_have_as_many_images_as_a_body(seeing):
    previous = {}
    for seed, status in enumerate([200, 200, 400]):
        body = as_question(RESPONSES, [part_for(RESPONSES, photo(seed, 7 * MIB))] * 2) | BRIEF
        reply = (await ask(seeing, RESPONSES, body | previous, status=status)).json
        previous = {"previous_response_id": reply.get("id")}
    assert "of stored items, and the limit is 32 MiB" in reply["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
async def test_a_body_of_photos_takes_no_more_than_is_counted_for_it(seeing, vision, path):
    photos = [photo(seed, 4 * MIB) for seed in range(5)]
    body = as_question(path, ["Which is best? 🙂", *(part_for(path, each) for each in photos)])
    request = encode("POST", path, json.dumps(body | BRIEF, ensure_ascii=False).encode())
    tracemalloc.start()
    try:
        async with seeing.connect(request) as client:
            assert (await client.read()).status == 200
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert vision.decoded == photos
    assert len(request) > 26 * MIB
    assert peak < 2.6 * len(request)  # Twice the body, and the files that are made of it.


@pytest.mark.parametrize(
    ("start", "write"),
    [
        (b"RIFF\xff\xff\xff\0WEBP", lambda data: url(data, "None")),  # If `mimetypes` can't tell.
        (b"", lambda data: url(data, "image/jpeg; charset=utf-8").replace(";base64", "; base64")),
        (b"", lambda data: base64.urlsafe_b64encode(data).decode()),
    ],
)
async def test_a_large_photo_may_be_labelled_and_encoded_as_a_small_one(
    seeing, vision, start, write
):
    data = start + photo(size=7 * MIB)
    part = {"type": "image_url", "image_url": write(data)}
    await ask(seeing, CHAT, as_question(CHAT, [part]) | BRIEF)
    assert vision.decoded == [data]


@pytest.mark.parametrize(
    ("path", "make_body", "complaint"),
    [
        (CHAT, lambda: {"messages": HI, "x": "x" * 32 * MIB}, "limit of 32 MiB"),
        (CHAT, lambda: {"messages": HI, "x": "x" * 8 * MIB}, "apart from its images"),
        (RESPONSES, lambda: {"input": HI, "metadata": {"x": url(bytes(7 * MIB))}}, "apart from"),
        (TEXT, lambda: {"prompt": url(bytes(7 * MIB))}, "limit of 8"),
    ],
)
async def test_only_images_may_make_a_body_larger(seeing, path, make_body, complaint):
    assert complaint in (await ask(seeing, path, make_body(), status=413)).error["message"]


@pytest.mark.parametrize(
    "write",
    [
        lambda text: text.replace("/", "\\/").encode(),  # As PHP and Swift do.
        lambda text: text.replace("+", "\\u002B").replace("=", "\\u003d").encode(),
        lambda text: text.replace("A", "A\\r\\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
)
async def test_a_body_may_be_written_as_other_tools_write_it(seeing, vision, write):
    data = photo(size=MIB)
    text = json.dumps(as_question(CHAT, [part_for(CHAT, data)]) | BRIEF, indent=2)
    assert (await seeing.ask("POST", CHAT, write(text))).status == 200
    assert vision.decoded == [data]


def random_value(rng, depth=2):
    if depth:
        values = [random_value(rng, rng.randrange(depth)) for _ in range(4)]
        return values if rng.random() < 0.3 else {random_value(rng, 0): each for each in values}
    start = rng.choice(["data:image/png;base64,", "/9j/", "", ':"AAAA'])
    odd = "".join(rng.choices('"\\\n:é🙂\ud800', k=rng.randrange(3)))
    return start + "A" * rng.randrange(1500) + odd + "/" * rng.randrange(1000)


async def test_taking_images_out_never_changes_what_a_body_means(monkeypatch):
    rng, num_shortened = random.Random(0), 0
    for _ in range(100):
        monkeypatch.setattr(_image_data, "_SLICE", rng.randrange(100, 3000))
        text = json.dumps(random_value(rng)).replace("/", rng.choice(["/", "\\/"]))
        body, images = bytearray(text.encode()), _image_data.ImageData()
        await images.take_from(body)
        assert json.loads(body, object_hook=images.put_back) == json.loads(text)
        num_shortened += len(body) < len(text)
    assert num_shortened > 30
