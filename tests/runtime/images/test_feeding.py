"""Images are encoded when they are needed and no more often, and leaving stops that."""

import random
import struct
from array import array
from functools import partial
from types import SimpleNamespace

import pytest
import trio
import trio.testing

import triolet
from tests.fake_vision import NUM_LAYERS, FakeTile, FakeVision, open_seeing_runtime
from tests.fakes import IMAGE, FakeModel, FakeWorker, expected_tokens, fake_logprob
from tests.runtime.images.test_forms import user
from tests.runtime.request.test_leaving import (
    GREEDY,
    CancelAtStep,
    assert_holds_nothing,
    no_collector,  # noqa: F401
)
from triolet._protocol import Embedded, ImageLayout, Tile
from triolet._settings import RuntimeSettings
from triolet.runtime._cache import _tails
from triolet.runtime._cache.tiers._format import Format
from triolet.runtime._cache.tiers._tiers import open_storage
from triolet.runtime._images._feeding import MAX_OPEN_IMAGES
from triolet.runtime._images._placing import PromptImage
from triolet.runtime._images._supply import Supply

both_kinds = pytest.mark.parametrize("blocks_per_state", [0, 2], ids=["attention", "hybrid"])


def quick_worker(num_blocks=64, blocks_per_state=0):
    model = FakeModel(num_blocks, blocks_per_state=blocks_per_state)
    return FakeWorker(model, seconds_per_layer=0)


async def ask(runtime, vision, *parts, count=6, **options):
    """Check the reply by its scores, each of which depends on all that the blocks hold."""
    reply = await runtime.generate(
        user(*parts), max_tokens=count, temperature=0, logprobs=0, **options
    )
    seen = vision.seen(*parts)
    tokens = expected_tokens(seen, count, GREEDY)
    scores = [fake_logprob(seen + tokens[:i], token) for i, token in enumerate(tokens)]
    for choice in reply.choices:
        assert list(choice.token_ids) == tokens
        assert [each.logprob for each in choice.logprobs] == scores
    return reply


@both_kinds
async def test_two_images_with_the_same_text_share_only_the_blocks_before(blocks_per_state):
    vision, text = FakeVision(), "t" * 40
    async with open_seeing_runtime(vision, quick_worker(64, blocks_per_state)) as runtime:
        await runtime.generate(user(text + "z" * 40), max_tokens=1)
        await ask(runtime, vision, text, b"2 cat", "What?")
        second = await ask(runtime, vision, text, b"2 dog", "What?")
        assert second.usage.cached_tokens == 32  # The image starts in the third block's last place.


@both_kinds
@pytest.mark.parametrize("grid", [(4, 5), (2, 3)])
async def test_another_question_encodes_nothing_wherever_the_image_ends(blocks_per_state, grid):
    vision = FakeVision(*grid)
    async with open_seeing_runtime(vision, quick_worker(64, blocks_per_state)) as runtime:
        for length in range(16):
            image = b"4 number %d" % length
            for question in "What is it?", "Where?", "Where?":
                await ask(runtime, vision, "t" * length, image, question)
            assert len(vision.encoded) == 4 * (length + 1)
            assert vision.checked.count(image) == vision.decoded.count(image) == 1


async def test_tails_are_bounded_and_go_with_their_blocks(monkeypatch):
    monkeypatch.setattr(_tails, "TAIL_BYTES", 600)
    async with open_seeing_runtime(vision := FakeVision(), quick_worker()) as runtime:
        for image, question in (b"3 cat", "a"), (b"3 dog", "a"), (b"3 cat", "b"):
            await ask(runtime, vision, image, question)
        assert [tile.number for tile in vision.encoded] == [0, 1, 2, 0, 1, 2, 2]
        for number in range(20):
            await runtime.generate(f"{number} " * 100, max_tokens=1)
        assert runtime._cache.tails.used == 0
        await ask(runtime, vision, b"3 cat", "a")
        runtime.clear_cache()
        assert runtime.statistics().memory.cached_bytes == 0


@both_kinds
async def test_requests_that_come_together_encode_their_image_once(blocks_per_state):
    vision = FakeVision()
    async with open_seeing_runtime(vision, quick_worker(128, blocks_per_state)) as runtime:
        async with trio.open_nursery() as nursery:
            for question in "abcde":
                nursery.start_soon(ask, runtime, vision, b"3 cat", question)
        await ask(runtime, vision, b"2 dog", n=3)
        assert len(vision.encoded) == 3 + 2
        await ask(runtime, vision, b"3 cat", cache_salt="another tenant")
        assert len(vision.encoded) == 3 + 2 + 3


async def test_a_small_image_passes_large_ones_and_few_are_open():
    vision, order, reserved = FakeVision(), [], []

    async def ask_about(image):
        await ask(runtime, vision, image)
        order.append(image)

    async def note_open_images():
        reserved.append(runtime._images.used)
        if vision.layers_run == 1:
            nursery.start_soon(ask_about, b"1 small")
            for number in range(8):
                await trio.sleep(0.01)
                nursery.start_soon(ask_about, b"4 number %d" % number)

    vision.in_layer = note_open_images
    async with open_seeing_runtime(vision, quick_worker(128)) as runtime:
        async with trio.open_nursery() as nursery:
            await ask_about(b"4 first")
        assert order[0] == b"1 small"
        assert max(reserved) == MAX_OPEN_IMAGES * vision.image_bytes
        assert_holds_nothing(runtime)


async def test_leaving_stops_the_tower_within_a_layer_and_a_retry_resumes():
    vision, scope = FakeVision(), trio.CancelScope()

    async def leave_in_the_third_tile():
        if vision.layers_run == 2 * NUM_LAYERS + 1:
            scope.cancel()
            await trio.testing.wait_all_tasks_blocked()

    vision.in_layer = leave_in_the_third_tile
    async with open_seeing_runtime(vision, quick_worker()) as runtime:
        with scope:
            await runtime.generate(user(b"4 cat"))
        assert vision.layers_run == 2 * NUM_LAYERS + 1
        assert_holds_nothing(runtime)
        await ask(runtime, vision, b"4 cat")
        assert [tile.number for tile in vision.encoded] == [0, 1, 2, 3]


@both_kinds
async def test_a_reply_that_loses_its_seat_closes_its_image(blocks_per_state):
    """An older reply grows into the whole pool while the image's second tile is being encoded."""
    vision, worker = FakeVision(), quick_worker(12 + blocks_per_state, blocks_per_state)
    run, open_later = worker.run, []

    async def run_slowly(step, grammars):
        """The older reply takes its time until the first tile has been encoded."""
        await trio.sleep(0 if vision.encoded else 0.02)
        if len(step.spans[0].tokens) == 185:
            await trio.sleep(0.1)
            open_later.append(runtime._images.used)
        return await run(step, grammars)

    async def wait_to_be_preempted():
        while len(vision.encoded) == 1 and runtime.statistics().requests.running == 2:  # noqa: ASYNC110
            await trio.sleep(0.001)

    worker.run, vision.in_layer = run_slowly, wait_to_be_preempted
    async with open_seeing_runtime(vision, worker, no_speculate=True) as runtime:
        async with (
            runtime.stream("a" * 19, max_tokens=170) as older,
            trio.open_nursery() as nursery,
        ):
            await anext(older)
            nursery.start_soon(ask, runtime, vision, b"3 cat")
            async for _ in older:
                pass
        assert (open_later, vision.decoded) == ([0], [b"3 cat"] * 2)
        assert_holds_nothing(runtime)


def test_a_tail_never_takes_in_a_tile_of_the_next_image():
    """A preempted reply may be back at one image's tail when a tile of the next is delivered."""
    layout = ImageLayout(array("i", [IMAGE] * 20), (Tile(0, 4, 5),))
    supply = Supply([PromptImage("", None, layout, b"", offset) for offset in (0, 24)])
    tail, kept = (Embedded(16, 20, array("f", [1] * 4)),), []
    lease = SimpleNamespace(find_tail=lambda: tail, keep_tail=kept.append)
    supply.catch_up(lease, 16)
    supply.add(Embedded(24, 44, array("f", [2] * 20)))
    supply.catch_up(lease, 16)
    assert supply.first_lacking(16) == 24
    supply.catch_up(lease, 24)
    assert [[(each.start, each.end) for each in pieces] for pieces in kept] == [[(16, 20)]]


async def test_a_tower_that_fails_ends_only_its_own_request():
    async with open_seeing_runtime(vision := FakeVision(), quick_worker()) as runtime:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, runtime, vision, b"3 cat")
            with pytest.raises(triolet.GenerationError, match="NaN"):
                await runtime.generate(user(b"2 NaN"))
        assert_holds_nothing(runtime)


@both_kinds
async def test_cancelling_at_every_point_leaves_nothing(blocks_per_state, no_collector):  # noqa: F811
    vision = FakeVision()
    async with open_seeing_runtime(vision, quick_worker(64, blocks_per_state)) as runtime:
        for number in range(1, 1000):
            runtime.clear_cache()
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(instrument := CancelAtStep(scope, number))
                await ask(runtime, vision, b"2 cat", "and", b"1 dog", count=2)
            trio.lowlevel.remove_instrument(instrument)
            assert_holds_nothing(runtime)
            if not scope.cancel_called:
                break
        assert 50 < number < 999
        await trio.testing.wait_all_tasks_blocked(0.01)
        assert no_collector() == []


@both_kinds
@pytest.mark.parametrize("seed", range(3))
async def test_a_crowd_in_a_small_pool_gets_the_replies_it_would_get_alone(blocks_per_state, seed):
    """They are preempted, leave and share parts of their prompts, with tiles of any size."""
    chance = random.Random(seed)
    vision = FakeVision(*[(4, 5), (2, 3), (1, 16)][seed])
    pieces = [b"1 cat", b"2 dog", b"3 owl", b"2 fox"]

    async def client():
        for _ in range(8):
            first, second = chance.choices(pieces, k=2)
            parts = "t" * chance.choice([0, 7]), first, chance.choice(["", "and"]), second
            with trio.move_on_after(chance.choice([0.005, 0.02, 30, 30])):
                await ask(runtime, vision, *parts, count=chance.choice([2, 70]))

    async with open_seeing_runtime(vision, quick_worker(26, blocks_per_state)) as runtime:
        async with trio.open_nursery() as nursery:
            for _ in range(6):
                nursery.start_soon(client)
        assert_holds_nothing(runtime)
        assert runtime.statistics().requests.completed >= 15
        assert runtime.statistics().requests.failed == 0


async def restart_and_count_tiles(folder, blocks_per_state, vision, *parts):
    worker, settings = quick_worker(64, blocks_per_state), RuntimeSettings(cache_dir=folder)
    with open_storage(settings, b"model", worker.model.block_bytes) as storage:
        async with open_seeing_runtime(vision, worker, storage=storage) as runtime:
            await ask(runtime, vision, *parts)
    return len(vision.encoded)


@both_kinds
async def test_a_tier_knows_an_image_by_its_file_and_by_the_tower(blocks_per_state, tmp_path):
    count, question = partial(restart_and_count_tiles, tmp_path, blocks_per_state), "What is in it?"
    assert await count(FakeVision(identity=b"one"), b"3 cat", question) == 3
    assert await count(FakeVision(identity=b"one"), b"3 cat", question) == 0
    assert await count(FakeVision(identity=b"one"), b"3 dog", question) == 3
    assert await count(FakeVision(identity=b"two"), b"3 cat", question) == 3


@both_kinds
@pytest.mark.parametrize("grid", [(4, 5), (2, 3)])
async def test_another_question_after_a_restart_encodes_nothing(blocks_per_state, grid, tmp_path):
    count = partial(restart_and_count_tiles, tmp_path, blocks_per_state)
    for length in range(16):
        assert await count(FakeVision(*grid), "t" * length, b"4 cat", "What is it?") == 4
        assert await count(FakeVision(*grid), "t" * length, b"4 cat", "Where?") == 0


async def test_a_tail_that_a_tier_has_lost_is_stored_again(tmp_path):
    count = partial(restart_and_count_tiles, tmp_path, 0)
    await count(FakeVision(), b"3 cat", "a")
    # The image's last tile ends at position 69, so the tail has five positions, of one number each.
    shape = struct.pack("<HH", 0b11111, 1)
    [file] = (it for it in tmp_path.glob("*/*") if it.read_bytes()[20:24] == shape)
    embeddings = array("f", FakeTile(b"3 cat", 2, 20).values[-5:]).tobytes()
    assert file.read_bytes()[24:] == embeddings.ljust(60, b"\0")
    file.unlink()
    assert [await count(FakeVision(), b"3 cat", question) for question in "bc"] == [1, 0]


def test_a_tail_that_is_larger_than_a_block_is_not_stored():
    form = Format(b"model", block_bytes=64)
    sizes = [size for size in range(20) if form.can_hold((Embedded(0, 1, array("f", [1] * size)),))]
    assert sizes == list(range(1, 16))
