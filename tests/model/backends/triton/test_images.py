"""The triton back end's steps with images, against ``transformers``."""

import numpy as np
import pytest

from tests.model.backends.triton.models import leave_during_the_first_layer, open_pair
from tests.model.images import chat_with_images, with_media
from tests.model.steps import random_tokens, span, step
from tests.vision_checkpoints import save_vision_model
from triolet.model._backends.triton._device import Graphs

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("model_type", ["idefics3", "qwen2_5_vl", "qwen3_5"])
def test_images_match_and_the_steps_after_them_replay_graphs(tmp_path, monkeypatch, model_type):
    chat = chat_with_images(save_vision_model(model_type, tmp_path))
    replayed, replay = [], Graphs.replay
    monkeypatch.setattr(Graphs, "replay", lambda it, key: (replayed.append(key), replay(it, key)))
    with open_pair(tmp_path) as pair:

        def part(start, end):
            plain = span(chat.tokens[:end], start, draws=min(end - start, 3))
            return pair.with_state(with_media(plain, chat), 0)

        def assert_matches(start, end):
            text = pair.with_state(span(random_tokens(1), blocks=20), 1)
            expected = [*pair.expected(step(text)), *chat.logits[start:end]]
            np.testing.assert_allclose(
                pair.logits(step(text, part(start, end))), expected, atol=2e-4
            )

        end = chat.tiles[-1].end
        pair.prefill_by_reference(part(0, end - 2))
        assert_matches(end - 2, end + 1)
        assert replayed == []
        assert_matches(end + 1, end + 2)
        assert replayed == [2]


def test_a_span_keeps_its_image_when_the_one_before_it_leaves(tmp_path, monkeypatch):
    chat = chat_with_images(save_vision_model("qwen2_vl", tmp_path))
    start = chat.tiles[0].start + 6  # The span goes on into the tile's second row.
    with open_pair(tmp_path) as pair:
        pair.prefill_by_reference(with_media(span(chat.tokens[:start]), chat))
        texts = (span([7], blocks=block, draws=0) for block in (20, 21))
        batch = step(*texts, with_media(span(chat.tokens[: start + 3], start), chat))
        batch.left[0] = 1
        seen = leave_during_the_first_layer(monkeypatch, batch, [1])
        np.testing.assert_allclose(pair.logits(batch), chat.logits[[start + 2]], atol=2e-4)
        assert seen == [4, 3]
