"""Each test pins one interleaving of passes, steps and callers. A layer takes one second."""

import gc
import logging
import weakref
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing

import triolet
from tests.fake_encoders import NUM_LAYERS, FakeEncoder, fake_vector, open_encoding_runtime
from tests.fakes import FakeModel

LONG = "x" * 499


@pytest.fixture
async def encoder(mock_clock):
    return FakeEncoder(mock_clock)


class Callers:
    """Makes requests from tasks of their own, and keeps what came of each under its text."""

    def __init__(self, runtime, nursery):
        self.runtime, self.nursery = runtime, nursery
        self.scopes, self.outcomes, self.ended_at = {}, {}, {}

    async def send(self, *texts):
        """Return once each is tokenized and waits for a pass."""
        for text in texts:
            jobs = self.runtime._encoders.runner._batcher.jobs
            earlier = set(jobs)
            self.nursery.start_soon(self.embed, text)
            while set(jobs) <= earlier and text not in self.outcomes:
                await trio.testing.wait_all_tasks_blocked(0.001)

    async def leave(self, text):
        self.scopes[text].cancel()

    async def embed(self, text, **options):
        self.scopes[text] = scope = trio.CancelScope()
        with scope:
            try:
                [self.outcomes[text]] = (await self.runtime.embed(text, **options)).vectors
            except triolet.TrioletError as error:
                self.outcomes[text] = error
        self.ended_at[text] = trio.current_time()


@asynccontextmanager
async def open_callers(encoder, **settings):
    async with open_encoding_runtime(encoder, **settings) as runtime:
        async with trio.open_nursery() as nursery:
            yield Callers(runtime, nursery)
        statistics = runtime.statistics()
        assert statistics.memory.reserved_bytes == 0
        assert statistics.requests.running == statistics.requests.waiting == 0


async def test_leaving_stops_the_pass_at_the_end_of_its_layer(mock_clock, encoder):
    async with open_callers(encoder) as callers:
        held = []

        async def leave():
            held.append(callers.runtime.statistics())
            await callers.leave(LONG)

        encoder.during[2] = leave
        await callers.embed(LONG)
    assert callers.ended_at == {LONG: 2}
    assert len(encoder.layers) == 2
    assert held[0].requests.running == 1
    assert held[0].memory.reserved_bytes > encoder.pass_bytes(500)
    assert callers.runtime.statistics().requests.cancelled == 1


async def test_the_others_in_a_batch_go_on_without_one_that_leaves(mock_clock, encoder):
    encoder.batch_tokens = 512
    stays, leaves = "a" * 199, "b" * 197
    async with open_callers(encoder) as callers:
        encoder.during[1] = lambda: callers.send(stays, leaves)
        encoder.during[NUM_LAYERS + 1] = lambda: callers.leave(leaves)
        await callers.embed(LONG)
    assert encoder.layers[NUM_LAYERS:] == [[198, 200]] + [[200]] * NUM_LAYERS
    assert callers.outcomes == {LONG: fake_vector(LONG), stays: fake_vector(stays)}


async def test_a_small_request_is_answered_within_the_pass_of_a_long_one(mock_clock, encoder):
    async with open_callers(encoder) as callers:
        encoder.during[1] = lambda: callers.send("a", "bb", "ccc")
        await callers.embed(LONG)
    # The first was handed to the thread at once. The long pass gets as much time as it gave.
    assert encoder.layers[: NUM_LAYERS + 2] == [[500]] + [[2]] * NUM_LAYERS + [[500]]
    assert callers.ended_at["a"] < callers.ended_at[LONG]
    assert callers.outcomes == {text: fake_vector(text) for text in (LONG, "a", "bb", "ccc")}


async def test_a_reply_gets_a_step_after_each_layer_and_is_not_changed(mock_clock, encoder):
    model, steps = FakeModel(), []
    run = model.run

    def run_counted(step):
        steps.append(len(encoder.layers))
        return run(step)

    model.run = run_counted
    async with open_callers(encoder, model=model) as callers:
        runtime, replies = callers.runtime, []

        async def generate():
            replies.append((await runtime.generate([97, 98], max_tokens=8, temperature=0)).text)

        async def start_others():
            await callers.send("a")  # Its pass then finds the step waiting behind it.
            callers.nursery.start_soon(generate)
            await trio.testing.wait_all_tasks_blocked()

        encoder.during[1] = start_others
        await generate()
        steps.clear()
        await callers.embed(LONG)
    assert steps[:3] == [2, 3, 4]
    assert replies[0] == replies[1]
    assert callers.outcomes == {LONG: fake_vector(LONG), "a": fake_vector("a")}


async def test_a_text_that_breaks_its_batch_fails_alone(mock_clock, encoder):
    encoder.batch_tokens = 512
    good, bad = "a" * 200, "b" * 199 + "!"
    async with open_callers(encoder) as callers:
        encoder.during[1] = lambda: callers.send(bad, good)
        await callers.embed(LONG)
    assert encoder.layers[NUM_LAYERS] == [201, 201]
    assert callers.outcomes[good] == fake_vector(good)
    assert isinstance(callers.outcomes[bad], triolet.GenerationError)
    assert "NaN (at index 0)" in str(callers.outcomes[bad])
    counts = callers.runtime.statistics().requests
    assert (counts.completed, counts.failed) == (2, 1)


@pytest.mark.parametrize(
    ("options", "settings"), [({"timeout": 1.5}, {}), ({"timeout": 9}, {"request_timeout": 1.5})]
)
async def test_a_deadline_ends_the_request_and_its_pass(
    mock_clock, encoder, caplog, options, settings
):
    caplog.set_level(logging.INFO, "triolet.requests")
    async with open_callers(encoder, **settings) as callers:
        await callers.embed(LONG, request_id="mine", **options)
    assert isinstance(callers.outcomes[LONG], triolet.DeadlineError)
    assert len(encoder.layers) == 2
    [line] = caplog.messages
    assert "id=mine outcome=cancelled reason=deadline prompt_tokens=500" in line


@pytest.mark.parametrize(("seconds", "is_whole"), [(10, True), (1.5, False)])
async def test_a_drain_waits_for_open_requests_and_refuses_new_ones(
    mock_clock, encoder, seconds, is_whole
):
    async with open_callers(encoder) as callers:

        async def drain():
            callers.nursery.start_soon(callers.runtime.drain, seconds)
            await trio.testing.wait_all_tasks_blocked()
            await callers.send("late")

        encoder.during[1] = drain
        await callers.embed(LONG)
    assert isinstance(callers.outcomes["late"], triolet.RuntimeClosedError)
    assert isinstance(callers.outcomes[LONG], triolet.RuntimeClosedError) != is_whole
    assert len(encoder.layers) == (NUM_LAYERS if is_whole else 2)


async def test_closing_the_runtime_ends_requests_that_are_outside_it(mock_clock, encoder):
    waiting, is_busy = "w" * 300, trio.Event()

    async def send():
        await callers.send(waiting)
        is_busy.set()

    encoder.during[1] = send
    async with trio.open_nursery() as nursery, open_encoding_runtime(encoder) as runtime:
        callers = Callers(runtime, nursery)
        nursery.start_soon(callers.embed, LONG)
        await is_busy.wait()
    assert [type(it) for it in callers.outcomes.values()] == [triolet.RuntimeClosedError] * 2
    assert len(encoder.layers) == 1


async def test_a_full_queue_refuses_the_next(mock_clock, encoder):
    async with open_callers(encoder, max_running=1, max_waiting=1) as callers:
        encoder.during[1] = lambda: callers.send("a" * 300, "b")
        await callers.embed(LONG)
    assert isinstance(callers.outcomes["b"], triolet.OverloadedError)
    counts = callers.runtime.statistics().requests
    assert (counts.completed, counts.rejected) == (2, 1)


@pytest.mark.parametrize("text", ["whole", "left", "failed!"])
async def test_nothing_of_a_request_is_kept_even_without_the_collector(mock_clock, encoder, text):
    items, encode = [], encoder.encode

    def encode_watched(batch, pause):
        items.extend(weakref.ref(item.tokens) for item in batch)
        return encode(batch, pause)

    encoder.encode = encode_watched
    gc.disable()
    logging.disable()  # The records that pytest keeps have the frames of an error.
    try:
        async with open_callers(encoder) as callers:
            if text == "left":
                encoder.during[2] = lambda: callers.leave(text)
            await callers.embed(text)
            callers.outcomes.clear()
            await callers.embed("next")
            assert items[0]() is None
    finally:
        logging.disable(logging.NOTSET)
        gc.enable()
