"""The work before the model, on a real tokenizer, template and grammar compiler."""

import tracemalloc
from contextlib import asynccontextmanager
from functools import partial

import attrs
import pytest
import trio

import triolet
from tests.checkpoints import make_tiny_checkpoint
from tests.runtime.budget.test_workspace import until
from triolet._units import MIB
from triolet.model._text._windows import WindowedEncoder
from triolet.runtime._budget import _division
from triolet.runtime._input import _grammars
from triolet.runtime._input._messages import rough_length

HI = [{"role": "user", "content": "Hi"}]
LONG = "a!" * 80_000


@pytest.fixture(scope="module")
def long_checkpoint(tmp_path_factory):
    return make_tiny_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=131_072)


@pytest.fixture
def windows(monkeypatch):
    """Lists the length of each piece of text that the library is given."""
    lengths, prepare = [], WindowedEncoder._prepare

    def watched(self, piece):
        prepare(self, piece)
        lengths.append(len(piece))

    monkeypatch.setattr(WindowedEncoder, "_prepare", watched)
    return lengths


@asynccontextmanager
async def opened(folder, buffers=48 * MIB, **settings):
    divide = _division.divide
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            _division, "divide", lambda *a, **k: attrs.evolve(divide(*a, **k), buffers=buffers)
        )
        async with triolet.open_runtime(folder, threads=1, **settings) as runtime:
            with trio.fail_after(120):
                yield runtime
            await until(lambda: runtime.statistics().memory.reserved_bytes == 0)


@pytest.mark.parametrize("method", ["tokenize", "generate", "prepare"])
async def test_long_text_lets_a_short_prompt_pass_and_stops_when_left(
    long_checkpoint, windows, method
):
    async with opened(long_checkpoint) as runtime:
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(getattr(runtime, method), LONG)
            await until(lambda: windows)
            assert len(await runtime.tokenize("hello")) == 1
            nursery.cancel_scope.cancel()
        assert runtime.statistics().memory.reserved_bytes == 0
        count = len(windows)
        await trio.sleep(0.05)
    assert len(windows) == count
    assert sum(windows) < len(LONG)
    assert max(windows) < 3000


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([{"role": "user", "content": LONG}], {}),
        ([{"role": "user", "content": [{"type": "text", "text": LONG}]}], {}),
        ([{"role": "assistant", "tool_calls": [{"function": {"arguments": LONG}}]}], {}),
        (HI, {"tools": [{"function": {"name": "f", "description": LONG}}]}),
        (HI, {"chat_template_kwargs": {"documents": [0] * len(LONG)}}),
    ],
    ids=["content", "parts", "calls", "tools", "variables"],
)
def test_a_long_chat_is_known_for_one_wherever_its_text_is(messages, options):
    assert rough_length(HI, {}) < 100
    assert rough_length(messages, options) >= len(LONG)


@pytest.mark.parametrize("method", ["tokenize", "generate"])
async def test_a_timeout_ends_tokenizing(long_checkpoint, windows, method):
    async with opened(long_checkpoint) as runtime:
        with pytest.raises(triolet.DeadlineError):
            await getattr(runtime, method)(LONG, timeout=0.005)
    assert sum(windows) < len(LONG)


async def test_a_chat_that_fills_the_context_fits_the_workspace(long_checkpoint):
    text = "\N{GRINNING FACE}<|im_end|>" + " word" * 130_000
    async with opened(long_checkpoint) as runtime:
        assert len(await runtime.tokenize([{"role": "user", "content": text}])) > 130_000


def nested(value, depth):
    return value if depth == 0 else nested([value], depth - 1)


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("{{ x | tojson(indent=4) }}", nested([0] * 380_000, 56)),
        ("{{ x | indent(200) }}", "a\n" * 300_000),
        ("{{ ' ' * x }}", 10**9),
        ("{% for _ in range(9999) %}{{ x }}{% endfor %}", "a" * 99_999),
        ("{% set all %}{% for _ in range(9999) %}{{ x }}{% endfor %}{% endset %}", "a" * 99_999),
    ],
    ids=["tojson", "indent", "times", "a loop", "a buffer"],
)
async def test_what_a_template_multiplies_is_refused_within_the_limit(
    tiny_checkpoint, template, value
):
    async with opened(tiny_checkpoint, chat_template=template) as runtime:
        tracemalloc.start()
        try:
            with pytest.raises(triolet.RequestTooLargeError, match="limit of 18 MiB"):
                await runtime.tokenize(HI, chat_template_kwargs={"x": value})
            assert tracemalloc.get_traced_memory()[1] < 18 * MIB
        finally:
            tracemalloc.stop()


async def test_leaving_stops_a_template_that_writes_nothing(tiny_checkpoint):
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    async with opened(
        tiny_checkpoint, chat_template="{% if x %}" + loops + "{% endif %}"
    ) as runtime:
        with pytest.raises(triolet.DeadlineError):
            await runtime.generate(HI, chat_template_kwargs={"x": 1}, timeout=0.05)


@pytest.mark.parametrize(
    "options",
    [{"n": 70, "regex": "a+"}, {"n": 24, "regex": ".*[aeiou].{20}"}],
    ids=["many", "growing"],
)
async def test_replies_whose_grammars_do_not_fit_together_take_turns(tiny_checkpoint, options):
    async with opened(tiny_checkpoint) as runtime:
        reply = await runtime.generate("Hi", max_tokens=6, seed=1, **options)
        alone = await runtime.generate("Hi", max_tokens=6, seed=1, regex=options["regex"])
    assert [bool(choice.finish_reason) for choice in reply.choices] == [True] * options["n"]
    assert reply.token_ids == alone.token_ids


async def test_a_request_does_not_wait_for_one_that_is_waiting_for_it(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(_grammars, "PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(_grammars, "FIRST_STATES", 6 * 1024)
    async with opened(tiny_checkpoint, 16 * MIB) as runtime:
        ask = partial(runtime.generate, "Hi", regex="a+", max_tokens=2)
        with runtime.reserve(7 * MIB), runtime.reserve(4 * MIB):
            async with runtime.stream("Hi", max_tokens=1):
                with pytest.raises(triolet.OverloadedError):
                    await ask()
        assert (await ask()).text
