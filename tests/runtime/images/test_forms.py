"""The forms in which a message may bring an image, and those that are refused."""

import base64
import json
import os

import pytest

import triolet
from tests.fake_vision import FakeVision, open_seeing_runtime
from tests.fakes import expected_tokens, open_fake_runtime
from tests.runtime.request.test_leaving import GREEDY, assert_holds_nothing
from triolet._protocol import MAX_IMAGES
from triolet.runtime._images import _parts

DATA = b"2" + bytes(range(256)) * 3000 + b"\xfb\xff\xfe"  # It is longer than one slice.
PLAIN = base64.b64encode(DATA).decode()


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def linked(url):
    return {"type": "image_url", "image_url": {"url": url}}


async def test_every_form_of_an_image_is_the_same_image(tmp_path):
    (path := tmp_path / "a.png").write_bytes(DATA)
    forms = [
        DATA,
        bytearray(DATA),
        path,
        {"type": "image", "image": memoryview(DATA)},
        {"type": "image", "path": path},
        {"type": "image", "base64": PLAIN.rstrip("=")},
        {"type": "image", "base64": base64.encodebytes(DATA).decode().replace("\n", "\r\n")},
        {"type": "image", "base64": base64.urlsafe_b64encode(DATA).decode()},
        {"type": "image", "image": f"data:image/png;base64,{PLAIN}"},
        {"type": "image_url", "image_url": f"DATA:;BASE64,{PLAIN}"},
        linked(f"data:image/png;name=a.png;base64,{PLAIN}\n"),
    ]
    async with open_seeing_runtime(vision := FakeVision()) as runtime:
        expected = expected_tokens(vision.seen("a\nb", DATA, "c"), 20, GREEDY)
        for form in forms:
            question = user("a", {"type": "text", "text": "b"}, form, "c")
            reply = await runtime.generate(question, max_tokens=20, temperature=0)
            assert list(reply.token_ids) == expected
            assert await runtime.tokenize(question) == list(reply.prompt_token_ids)
        assert vision.decoded == [DATA]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (linked("http://localhost/cat.png"), "send the data"),
        (linked(__file__), "send the data"),
        ({"type": "image", "image": __file__}, "pathlib.Path"),
        ({"type": "image", "path": __file__}, "pathlib.Path"),
        ({"type": "image"}, "send the data"),
        (linked("data:image/png;base64,a*bc"), "not valid base64"),
        (linked("data:image/png;base64,abcdé"), "not valid base64"),
        (linked("data:image/png;base64,abcde"), "not valid base64"),
        (linked(f"data:image/png;base64,{base64.b64encode(b'1')}"), "begins with \"b'MQ=='"),
        (b"bad", "not an image"),
        (b"1 cut short", "damaged"),
        ({"type": "input_audio"}, "only text and images"),
    ],
)
async def test_a_bad_image_is_refused_on_entry_by_its_name(part, cause):
    async with open_seeing_runtime() as runtime:
        with pytest.raises(triolet.InvalidRequestError, match=cause) as refusal:
            async with runtime.stream(user(b"1 good", "and", part)):
                pytest.fail("it was admitted")
        assert refusal.value.param == "messages[0].content[2]"
        assert_holds_nothing(runtime)


async def test_a_path_must_be_a_file_within_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(_parts, "MAX_FILE_BYTES", 1024)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "large").write_bytes(bytes(1025))
    causes = {"none": "No such file", "pipe": "not a file", "large": "the limit is 1"}
    async with open_seeing_runtime() as runtime:
        for name, cause in causes.items():
            with pytest.raises(triolet.InvalidRequestError, match=cause):
                await runtime.generate(user(tmp_path / name))


async def test_what_could_never_fit_is_refused_before_any_decoding():
    async with open_seeing_runtime(vision := FakeVision()) as runtime:
        with pytest.raises(triolet.RequestTooLargeError, match="maximum context length"):
            await runtime.generate(user(*[b"4"] * 13))
        with pytest.raises(triolet.InvalidRequestError, match=f"more than {MAX_IMAGES} images"):
            await runtime.generate(user(*[b"1"] * (MAX_IMAGES + 1)))
        with pytest.raises(triolet.InvalidRequestError, match="truncate_prompt_tokens can't"):
            await runtime.generate(user(b"1"), truncate_prompt_tokens=10)
        assert vision.checked == []


async def test_a_model_that_cannot_see_says_so():
    async with open_fake_runtime() as runtime:
        assert runtime.limits.max_image_tokens == 0
        with pytest.raises(triolet.InvalidRequestError, match=r"content\[1\] is an image, but"):
            await runtime.generate(user("What is this?", b"1"))


async def test_images_follow_their_results_when_those_are_put_in_order():
    calls = [{"id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": it, "content": [it.encode()]} for it in "ab"]
    start = [*user("Look"), {"role": "assistant", "tool_calls": calls}]
    async with open_seeing_runtime(vision := FakeVision()) as runtime:
        await runtime.generate([*start, *reversed(results)], max_tokens=1)
        await runtime.generate([*start, *results], max_tokens=1)
        assert vision.decoded == [b"a", b"b"]


async def test_a_conversation_keeps_an_image_as_it_was_read(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"3 cat")
    async with open_seeing_runtime(vision := FakeVision()) as runtime:
        chat = runtime.conversation(max_tokens=20, temperature=0)
        await chat.generate([path, "What is it?"])
        path.unlink()
        saved = json.loads(json.dumps(chat.transcript))
        text = {"type": "text", "text": "What is it?"}
        assert saved[0]["content"] == [linked("data:image/png;base64,MyBjYXQ="), text]
        restored = runtime.conversation(transcript=saved, max_tokens=20, temperature=0)
        assert (await chat.generate("Why?")).text == (await restored.generate("Why?")).text
        assert (chat.transcript, vision.decoded) == (restored.transcript, [b"3 cat"])


async def test_a_turn_does_not_copy_the_images_of_earlier_ones():
    async with open_seeing_runtime(vision := FakeVision()) as runtime:
        chat = runtime.conversation(max_tokens=1)
        await chat.generate([DATA, "What is it?"])
        runtime.clear_cache()
        await chat.generate("Why?")
    assert [each is DATA for each in vision.decoded] == [True, True]


async def test_a_continuation_brings_its_images_to_a_runtime_that_sees_alike():
    async with open_seeing_runtime() as runtime:
        start = await runtime.prepare(user(DATA), max_tokens=20, temperature=0)
    assert start.size_bytes > len(DATA)
    async with open_seeing_runtime(vision := FakeVision()) as runtime:
        reply = await runtime.generate(start)
        assert list(reply.token_ids) == expected_tokens(vision.seen(DATA), 20, GREEDY)
    async with open_seeing_runtime(FakeVision(identity=b"other")) as runtime:
        with pytest.raises(triolet.InvalidRequestError, match="encodes images differently"):
            await runtime.generate(start)
