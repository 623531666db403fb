"""Steps with images, against ``transformers``. The embeddings are those of its own tower."""

import functools
import itertools
from array import array

import attrs
import numpy as np
import pytest

from tests.model.images import chat_with_images, with_media
from tests.model.steps import greedy, loaded, poison, random_tokens, span, step, with_state
from tests.vision_checkpoints import VISION_MODELS, save_vision_model
from triolet._protocol import Embedded, Media, Tile
from triolet.model._backends._media import axis_shifts

TEXT = random_tokens(37)
CASES = [
    *itertools.product(VISION_MODELS, ["torch", "cpu"]),
    *((name, "transformers") for name in VISION_MODELS if not name.startswith("qwen3")),
]


@pytest.fixture(scope="module")
def make_chat(tmp_path_factory):
    @functools.cache
    def make(model_type, flat=False):
        reference = save_vision_model(model_type, tmp_path_factory.mktemp(model_type), flat)
        return chat_with_images(reference)

    return make


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def shared(request, make_chat):
    model_type, backend = request.param
    chat = make_chat(model_type)
    with loaded(chat.folder, 256, backend=backend, device="cpu") as model:
        yield chat, model


@pytest.fixture
def chat(shared):
    return shared[0]


@pytest.fixture
def model(shared):
    poison(shared[1])
    return shared[1]


def part(model, chat, start, end, draws=None, slot=0):
    plain = span(chat.tokens[:end], start, 16 * slot, end - start if draws is None else draws)
    return with_state(model, with_media(plain, chat), slot)


def in_chunks(model, chat, size):
    starts = range(0, len(chat.tokens), size)
    spans = (part(model, chat, at, min(at + size, len(chat.tokens))) for at in starts)
    return np.concatenate([model.logits(step(each)) for each in spans])


def assert_matches(model, logits, expected):
    if model.compute.backend == "cpu":  # It rounds, and may then choose another expert for a row.
        assert np.median((logits - expected).std(axis=1)) < 0.06 * expected.std()
    else:
        np.testing.assert_allclose(logits, expected, rtol=0, atol=2e-4)


def assert_same(model, logits, expected):
    """The cpu back end promises every bit."""
    assert np.isfinite(expected).all()
    tolerance = 0 if model.compute.backend == "cpu" else 1e-4
    np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance)


def test_two_images_match_in_one_span_and_in_odd_chunks(model, chat):
    whole = model.logits(step(part(model, chat, 0, len(chat.tokens), draws=64)))
    assert_matches(model, whole, chat.logits[-64:])
    chunked = in_chunks(model, chat, 7)
    assert_matches(model, chunked, chat.logits)
    assert_same(model, chunked[-64:], whole)


def test_spans_with_and_without_images_share_a_step(model, chat):
    """One span ends inside the first tile, and one starts inside the last."""
    length, first, last = len(chat.tokens), chat.tiles[0].start + 2, chat.tiles[-1].start + 1
    text = with_state(model, span(TEXT, blocks=32, draws=2), slot=2)
    alone = in_chunks(model, chat, 64)
    expected = [alone[first - 3 : first], model.logits(step(text)), alone[-20:]]
    model.run(step(part(model, chat, 0, last, draws=0, slot=1)))
    leaver = part(model, chat, 0, length, draws=0, slot=3)
    spans = part(model, chat, 0, first, draws=3), text, part(model, chat, last, length, 20, slot=1)
    batch = step(leaver, *spans)
    batch.left[0] = 1
    assert_same(model, model.logits(batch), np.concatenate(expected))


def test_a_draft_after_images_is_checked_and_settled(model, chat):
    """The draft has two tokens of the reply that the chat ends with, and then a wrong one."""
    expected, known = in_chunks(model, chat, 64), len(chat.tokens) - 5
    model.run(step(part(model, chat, 0, known - 1, draws=0)))
    drafting = part(model, chat, known - 1, known + 3)
    drafting.tokens[-1] += 1
    [result] = model.run(step(attrs.evolve(drafting, num_drafted=3)))
    assert list(result.tokens[:3]) == chat.tokens[known : known + 3]
    rest = model.logits(step(part(model, chat, known + 2, known + 5)))
    assert_same(model, rest, expected[known + 2 :])


@pytest.mark.parametrize("backend", ["torch", "transformers"])
@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl"])
def test_the_published_config_and_names_match(make_chat, model_type, backend, caplog):
    chat = make_chat(model_type, flat=True)
    with loaded(chat.folder, backend=backend, device="cpu") as model:
        assert_matches(model, in_chunks(model, chat, 64), chat.logits)
    assert "ignored" not in caplog.text


@pytest.mark.parametrize("backend", ["torch", "cpu", "transformers"])
def test_embeddings_that_do_not_fit_their_tiles_are_refused(make_chat, backend, caplog):
    with loaded(make_chat("idefics3").folder, backend=backend, device="cpu") as model:
        before = greedy(model, TEXT, 2)
        for end, size in (5, 48), (6, 47), (7, 48):
            media = Media([Tile(2, 2, 2)], [Embedded(2, end, array("f", [1] * (end - 2) * size))])
            with pytest.raises(ValueError, match=r"embeddings|reshape"):
                model.run(step(attrs.evolve(span(TEXT), media=media)))
        assert greedy(model, TEXT, 2) == before
    assert "ignored" not in caplog.text


@pytest.mark.parametrize(("start", "end"), [(0, 12), (3, 5), (7, 10), (11, 12), (12, 12)])
def test_the_three_positions_of_each_row(start, end):
    wide = [(1, 1, 1), (1, 1, 2), (1, 1, 3), (1, 2, 1), (1, 2, 2), (1, 2, 3)]
    expected = [(0, 0, 0), *wide, (4, 4, 4), (5, 5, 5), (5, 6, 5), (7, 7, 7), (8, 8, 8)]
    media = Media([Tile(1, 2, 3), Tile(8, 2, 1)])
    shifts = axis_shifts(attrs.evolve(span([0] * end, start), media=media))
    assert list(map(tuple, np.arange(start, end)[:, None] + shifts)) == expected[start:end]
