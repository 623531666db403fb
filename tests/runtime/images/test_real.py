"""Whole requests with images, on real towers and back ends, against ``transformers``."""

import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw, ImageFont

import triolet
from tests.vision_checkpoints import Reference, picture, save_vision_model, user
from triolet.model._encoders.vision.towers._tower import Tower

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture
def passes(monkeypatch):
    """Lists the tiles that any tower is given."""
    tiles, encode = [], Tower.encode
    monkeypatch.setattr(
        Tower,
        "encode",
        lambda self, items, pause: tiles.extend(items) or encode(self, items, pause),
    )
    return tiles


def two_image_chat(first, second, question):
    answer = {"role": "assistant", "content": "A picture."}
    return [user("Look at this: ", picture(first)), answer, user(picture(second), question)]


@pytest.mark.parametrize(
    ("model_type", "backend"),
    [
        ("idefics3", "torch"),
        ("qwen2_vl", "transformers"),
        ("qwen2_5_vl", "torch"),
        ("qwen3_5", "torch"),
    ],
)
async def test_two_images_match_transformers_chunked_and_cached(
    model_type, backend, tmp_path, passes
):
    reference = save_vision_model(model_type, tmp_path)
    async with triolet.open_runtime(tmp_path, backend=backend, dtype="float32") as runtime:
        runtime._engine.scheduler._max_tokens = 7  # So that chunks end within tiles.
        replies, counts = [], []
        for chat in (0, 1, "And this?"), (0, 1, "What is that?"), (0, 2, "And this?"):
            passes.clear()
            prompt = reference.prompt(messages := two_image_chat(*chat))
            reply = await runtime.generate(messages, **GREEDY)
            assert list(reply.prompt_token_ids) == prompt.tokens
            assert list(reply.token_ids) == prompt.greedy(12)
            replies.append(reply.text)
            counts.append(len(passes))
    assert replies[0] != replies[2]
    assert counts[1] == 0 < counts[2] <= counts[0]


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_5"])
async def test_on_the_cpu_no_score_depends_on_chunks_or_the_cache(model_type, tmp_path):
    save_vision_model(model_type, tmp_path)
    messages, scores = two_image_chat(0, 1, "And this?"), []
    async with triolet.open_runtime(tmp_path, backend="cpu") as runtime:
        for step_tokens, salt in (512, "a"), (512, "a"), (5, "b"):
            runtime._engine.scheduler._max_tokens = step_tokens
            reply = await runtime.generate(messages, logprobs=0, cache_salt=salt, **GREEDY)
            scores.append([each.logprob for each in reply.logprobs])
    assert scores[0] == scores[1] == scores[2]


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_5"])
async def test_a_new_question_needs_no_tower_after_a_restart(model_type, tmp_path, passes):
    save_vision_model(model_type, model := tmp_path / "model")

    async def ask(runtime, question, **options):
        messages = [user(picture(0), question)]
        reply = await runtime.generate(messages, logprobs=0, **GREEDY, **options)
        return [each.logprob for each in reply.logprobs]

    settings = {"backend": "cpu", "cache_dir": tmp_path / "cache", "cache_timeout": 60}
    async with triolet.open_runtime(model, **settings) as runtime:
        await ask(runtime, "What is this?")
        expected = await ask(runtime, "Why?", cache_salt="another")
    async with triolet.open_runtime(model, **settings) as runtime:
        passes.clear()
        assert await ask(runtime, "Why?") == expected
    assert not passes


async def test_a_spelled_image_token_stays_text(tmp_path):
    reference = save_vision_model("qwen2_vl", tmp_path)
    image_token = reference.model.config.image_token_id
    async with triolet.open_runtime(tmp_path, backend="torch") as runtime:
        plain = await runtime.tokenize([user(picture(0), "a")])
        spelled = await runtime.tokenize([user(picture(0), "<|image_pad|>")])
    assert spelled.count(image_token) == plain.count(image_token) > 0


def number_picture(number):
    image = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(image).text((120, 140), number, "black", ImageFont.load_default(160))
    return image


async def test_smolvlm_reads_numbers_on_the_cpu_back_end():
    async with triolet.open_runtime(SMOLVLM, max_image_tokens=64) as runtime:
        for number in "4827", "1950":
            question = user(number_picture(number), "What number is in the picture?")
            assert number in (await runtime.generate([question], **GREEDY)).text
        # Its template writes the space that a reply begins with, so the text must not have it too.
        chat = runtime.conversation(temperature=0, max_tokens=48)
        story = await chat.generate("Tell a long story about a cat.")
        assert story.text[0].isalpha()
        reply = await chat.generate("Go on.", max_tokens=1)
        assert reply.usage.cached_tokens == (story.usage.total_tokens - 1) // 16 * 16


async def test_smolvlm_replies_as_in_transformers():
    """At half of its usual size the picture is three tiles, where it would be nine."""
    question = [user(number_picture("4827").crop((0, 100, 640, 400)), "Describe this picture.")]
    reference = Reference(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.safetensors"]))
    reference.image_processor.size = {"longest_edge": 1024}
    prompt = reference.prompt(question)
    async with triolet.open_runtime(SMOLVLM, dtype="float32", max_image_tokens=192) as runtime:
        reply = await runtime.generate(question, **GREEDY)
    assert list(reply.prompt_token_ids) == prompt.tokens
    assert list(reply.token_ids) == prompt.greedy(12)
