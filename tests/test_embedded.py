"""The real model in a Trio program."""

import json
import random
import threading

import attrs
import pytest
import trio

import triolet
from tests.checkpoints import REAL_MODEL
from triolet.runtime._budget._division import divide
from triolet.runtime._engine._scheduler import Scheduler
from triolet.runtime._input import _grammars

COPY = "Repeat this text: " + "The quick brown fox jumps over the lazy dog near the river. " * 3


async def test_a_reply_is_the_same_alone_in_company_preempted_drafted_and_cached(monkeypatch):
    """To the last bit of every token's log-probability."""
    rng = random.Random(0)
    prompts = [COPY, *(rng.choices(range(300, 3000), k=size) for size in (1, 17, 40, 90, 90))]
    replies = [[] for _ in prompts]

    async def ask(runtime, number, **options):
        sampling = {"seed": number, "temperature": number % 2, "repetition_penalty": 1 + number / 9}
        reply = await runtime.generate(
            prompts[number], max_tokens=48, ignore_eos=True, logprobs=2, **sampling, **options
        )
        replies[number].append(list(reply.logprobs))
        return reply

    async with triolet.open_runtime(REAL_MODEL, no_speculate=True, cache_size=0) as runtime:
        for number in range(len(prompts)):
            await ask(runtime, number)

    preempt = Scheduler._preempt
    num_lost = []

    def small_pool(*args, **kwargs):
        return attrs.evolve(divide(*args, **kwargs), num_blocks=20)

    def counting(self, sequence):
        num_lost.append(sequence.num_computed)
        preempt(self, sequence)

    monkeypatch.setattr("triolet.runtime._budget._division.divide", small_pool)
    monkeypatch.setattr("triolet.runtime._engine._scheduler.Scheduler._preempt", counting)
    async with triolet.open_runtime(REAL_MODEL) as runtime:
        async with trio.open_nursery() as nursery:
            for number in range(len(prompts)):
                nursery.start_soon(ask, runtime, number)
        await ask(runtime, 0)
        assert (await ask(runtime, 0)).usage.cached_tokens > 0
        assert runtime.statistics().tokens.accepted > 0
    assert any(num_lost)
    for alone, *others in replies:
        assert others == [alone] * len(others)


async def test_constraints_and_tools(monkeypatch):
    question = [{"role": "user", "content": "Add 2 and 3."}]
    numbers = {"properties": {"a": {"enum": [2]}, "b": {"enum": [3]}}, "required": ["a", "b"]}
    tools = [{"type": "function", "function": {"name": "add", "parameters": numbers}}]
    async with triolet.open_runtime(REAL_MODEL) as runtime:
        reply = await runtime.generate(question, tools=tools, tool_choice="required", temperature=0)
        assert json.loads(reply.tool_calls[0].arguments) == {"a": 2, "b": 3}

        options = {"regex": "([a-z ]{0,9}a[a-z ]{7})+", "seed": 1, "max_tokens": 40}
        roomy = await runtime.generate(question, **options)
        compiled, recover = [], _grammars.GrammarSlot.recover
        monkeypatch.setattr(_grammars, "FIRST_STATES", 64)
        monkeypatch.setattr(_grammars, "STATE_GROWTH", 1.2)
        monkeypatch.setattr(
            _grammars.GrammarSlot, "recover", lambda *a: compiled.append(a[1]) or recover(*a)
        )
        assert (await runtime.generate(question, **options)).text == roomy.text
        assert any(compiled)  # It ran out of states in the middle of the reply.
        assert runtime.statistics().memory.reserved_bytes == 0


async def test_closing_or_cancelling_the_load_leaves_no_thread(tiny_checkpoint):
    def ours():
        return [thread for thread in threading.enumerate() if thread.name.startswith("triolet")]

    before = ours()
    async with triolet.open_runtime(tiny_checkpoint):
        assert len(ours()) > len(before)
    with trio.move_on_after(0.01) as scope:
        async with triolet.open_runtime(tiny_checkpoint):
            pass
    assert scope.cancelled_caught
    assert ours() == before


async def test_a_constraint_that_would_crash_or_swamp_the_compiler_is_refused(tiny_checkpoint):
    links = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(3000)}
    chain = {"$ref": "#/$defs/0", "$defs": links | {"3000": {"type": "string"}}}
    async with triolet.open_runtime(tiny_checkpoint) as runtime:
        for options in ({"json_schema": chain}, {"regex": "a?" * 20_000}):
            with pytest.raises(triolet.InvalidRequestError, match="too deep or too complex"):
                await runtime.generate("Hi", **options)
        reply = await runtime.generate("Hi", regex="((a{1000}){1000}){1000}", max_tokens=3)
        assert set(reply.text) == {"a"}
        with pytest.raises(triolet.InvalidRequestError, match="no token") as caught:
            await runtime.generate("Hi", regex=r"a\x04")
        assert caught.value.param == "regex"

        long = {"json_schema": {"type": "string", "maxLength": 20_000}, "max_tokens": 3000}
        reply = await runtime.generate("Hi", **long, logit_bias={33662: 100, 18: 50})
        assert reply.text.count(" hello") == 2999


async def test_a_tool_that_is_not_strict_may_have_keywords_that_cannot_be_enforced(tiny_checkpoint):
    loose = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools = [
        {"function": {"name": "f", "parameters": loose}},
        {"function": {"name": "g", "strict": True}},
    ]
    question = [{"role": "user", "content": "Hi"}]
    async with triolet.open_runtime(tiny_checkpoint) as runtime:
        for choice in ("auto", "required"):
            reply = await runtime.generate(question, tools=tools, tool_choice=choice, max_tokens=2)
            assert reply.finish_reason == "length"
        only_g = {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": tools[1:]},
        }
        reply = await runtime.generate(
            question, tools=tools, tool_choice=only_g, parallel_tool_calls=False
        )
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [("g", "{}")]
