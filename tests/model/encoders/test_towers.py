"""Vision towers and their preprocessing, held against those of ``transformers``."""

import functools
import io
import json
import logging
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.vision_checkpoints import VISION_MODELS, Reference, picture, save_vision_model, user
from triolet._errors import InvalidRequestError, StartupError
from triolet._protocol import UNLIMITED, ImageFile
from triolet.model._backends._provider import Compute
from triolet.model._encoders.vision import _resizing
from triolet.model._encoders.vision._loading import open_tower
from triolet.model._sources._checkpoint import open_checkpoint

FLOAT32 = Compute(device="cpu", dtype="float32", threads=1)
DEFAULT = Compute(device="cpu", threads=3)


def nothing():
    pass


def load(folder, compute=FLOAT32, max_image_tokens=2048):
    return open_tower(open_checkpoint(str(folder)), compute, max_image_tokens).load(nothing)


def cut(vision, image):
    return vision.cut(vision.open(image, "image", UNLIMITED), "image", UNLIMITED)


def embed(vision, image, pause=nothing):
    """Return ``[positions, hidden]`` for all the image's tiles."""
    tiles = [(vision.tower.encode([it], pause)[0], len(it)) for it in cut(vision, image)]
    return np.vstack([np.reshape(values, (count, -1)) for values, count in tiles])


def noise(width, height):
    rng = np.random.default_rng(width * height)
    return Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))


def sizes(count, longest, max_ratio=200):
    rng = random.Random(longest)
    drawn = [(round(longest ** rng.random()), round(longest ** rng.random())) for _ in range(count)]
    edges = [(1, 1), (1, 200), (200, 1), (longest, longest), (longest, 1), (1, longest)]
    return [size for size in edges + drawn if max(size) <= max_ratio * min(size)]


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(model_type, flat=False):
        return save_vision_model(model_type, tmp_path_factory.mktemp(model_type), flat)

    return save


@pytest.fixture
def copied(saved, tmp_path):
    return lambda model_type: shutil.copytree(saved(model_type).folder, tmp_path / model_type)


@pytest.mark.parametrize(
    ("model_type", "flat"),
    [*((each, False) for each in VISION_MODELS), ("qwen2_vl", True), ("qwen2_5_vl", True)],
)
def test_embeddings_are_those_of_the_library(saved, model_type, flat):
    reference = saved(model_type, flat)
    exact, fast = load(reference.folder), load(reference.folder, DEFAULT)
    for image in picture(0), noise(200, 333), noise(1, 1):
        expected = reference.prompt([user(image)]).embeddings().reshape(-1, 48)
        np.testing.assert_allclose(embed(exact, image), expected, atol=1e-4)
        assert np.linalg.norm(embed(fast, image) - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_5"])
def test_an_image_of_many_pieces_has_the_embeddings_of_the_library(copied, model_type):
    folder = copied(model_type)
    size = {"shortest_edge": 256, "longest_edge": 64 * 400}
    update_json(folder / "preprocessor_config.json", size=size)
    image = noise(8 * 23, 8 * 15)  # It has 1,380 patches.
    expected = Reference(folder).prompt([user(image)]).embeddings()
    np.testing.assert_allclose(embed(load(folder), image), expected, atol=1e-4)
    error = embed(load(folder, DEFAULT), image) - expected
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"max_image_size": {"longest_edge": 38}},  # As in the 2B models, patches don't fill it.
        {"size": {"longest_edge": 77}},
        {"do_image_splitting": False},
        {"do_normalize": False, "resample": 2},
    ],
)
def test_other_settings_of_the_preprocessor_are_followed(copied, changes):
    update_json((folder := copied("idefics3")) / "preprocessor_config.json", **changes)
    vision, reference = load(folder), Reference(folder)
    for image in noise(200, 90), noise(31, 33):
        expected = reference.prompt([user(image)]).embeddings().reshape(-1, 48)
        np.testing.assert_allclose(embed(vision, image), expected, atol=1e-4)
        assert sum(it.values.nbytes for it in cut(vision, image)) < vision.image_bytes


@pytest.mark.parametrize(("model_type", "max_ratio"), [("idefics3", 1000), ("qwen2_vl", 200)])
def test_tokens_and_pixels_are_those_of_the_library(saved, model_type, max_ratio):
    reference = saved(model_type)
    vision, processor = load(reference.folder), reference.image_processor
    tower = open_tower(open_checkpoint(str(reference.folder)), FLOAT32, 2048)
    plain = reference.tokenizer(
        reference.tokenizer.apply_chat_template(
            [user(picture(0))], tokenize=False, add_generation_prompt=True
        )
    ).input_ids
    place = plain.index(tower.image_token)
    assert tower.placeholder in reference.tokenizer.decode(plain)
    for size in sizes(120, 500, max_ratio):
        image = noise(*size)
        prompt, items = reference.prompt([user(image)]), cut(vision, image)
        layout = vision.lay_out(ImageFile(b"", *size, "image/png"), "image")
        assert [*plain[:place], *layout.tokens, *plain[place + 1 :]] == prompt.tokens, size
        covered = [at for tile in layout.tiles for at in range(tile.start, tile.end)]
        assert covered == [at for at, it in enumerate(layout.tokens) if it == tower.image_token]
        assert [len(it) for it in items] == [it.rows * it.columns for it in layout.tiles]
        raw = processor(image, do_rescale=False, do_normalize=False)["pixel_values"]
        ours = np.stack([item.values.transpose(2, 0, 1) for item in items])
        if reference.is_qwen:
            grid = prompt.inputs["image_grid_thw"][0, 1:] // 2
            assert [layout.tiles[0].rows, layout.tiles[0].columns] == grid.tolist()
            assert np.array_equal(processor.patchify(ours[0], 4, 2, 2)[0], raw), size
        else:
            assert np.array_equal(ours, raw[0]), size


@pytest.mark.parametrize("method", [Image.Resampling.LANCZOS, Image.Resampling.BICUBIC])
def test_resizing_in_pieces_changes_no_pixel(monkeypatch, method):
    monkeypatch.setattr(_resizing, "PIECE_PIXELS", 2000)
    shapes = sizes(120, 300, 300)
    for source, target in zip(shapes, reversed(shapes), strict=True):
        image = noise(*source)
        resized = _resizing.resize(image, _resizing.Size(*target), method, nothing)
        assert resized.tobytes() == image.resize(target, method).tobytes(), (source, target)


@pytest.mark.parametrize("model_type", ["idefics3", "qwen2_vl"])
@pytest.mark.parametrize("limit", [4, 5, 12, 21, 39, 2048])
def test_no_image_passes_the_limit_and_one_within_it_is_left_alone(saved, model_type, limit):
    folder = saved(model_type).folder
    limited, free = load(folder, max_image_tokens=limit), load(folder)
    assert limited.identity == free.identity
    for size in sizes(1000, 30000):
        layout, own = (
            it.lay_out(ImageFile(b"", *size, "image/png"), "image") for it in (limited, free)
        )
        count, own_count = (sum(t.rows * t.columns for t in it.tiles) for it in (layout, own))
        assert 0 < count <= limited.max_image_tokens <= limit, size
        assert max(tile.rows * tile.columns for tile in layout.tiles) <= limited.tower.max_tokens
        # Qwen scales an image by its number of pixels, and only then rounds its sides down.
        fits = model_type == "idefics3" or round(size[0] / 8) * round(size[1] / 8) <= limit
        if fits and own_count <= limit:
            assert layout == own, size


def test_a_limit_below_one_tile_names_the_least(saved):
    with pytest.raises(StartupError, match="--max-image-tokens from 3 to at least 4"):
        load(saved("smolvlm").folder, max_image_tokens=3)


def test_qwen_refuses_a_sliver(saved):
    vision = load(saved("qwen2_vl").folder)
    file = vision.open(noise(402, 2), "messages[0]", UNLIMITED)
    for method, *rest in [vision.lay_out], [vision.check, UNLIMITED], [vision.cut, UNLIMITED]:
        with pytest.raises(InvalidRequestError, match=r"402 x 2 pixels.* 200 times") as caught:
            method(file, "messages[0]", *rest)
        assert caught.value.param == "messages[0]"


def test_a_file_that_is_cut_short_fails_the_check(saved):
    vision, data = load(saved("idefics3").folder), io.BytesIO()
    noise(64, 64).save(data, "PNG")
    vision.check(vision.open(data.getvalue(), "image", UNLIMITED), "image", UNLIMITED)
    with pytest.raises(InvalidRequestError, match="cut short"):
        vision.check(vision.open(data.getvalue()[:5000], "image", UNLIMITED), "image", UNLIMITED)


@pytest.mark.parametrize("model_type", ["idefics3", "qwen2_5_vl"])
def test_a_pass_within_a_pause_or_a_pass_that_was_left_changes_no_bit(saved, model_type):
    vision = load(saved(model_type).folder, DEFAULT)
    first, second = cut(vision, picture(0))[0], cut(vision, picture(1, 90, 30))[0]
    pauses = []
    alone = vision.tower.encode([first], lambda: pauses.append(None))
    other = vision.tower.encode([second], nothing)
    assert len(pauses) > 2 * 3  # It has two layers.

    def run_another():
        assert vision.tower.encode([second], nothing) == other

    def leave():
        if pauses.pop() or len(pauses) == 5:
            raise KeyboardInterrupt

    assert vision.tower.encode([first], run_another) == alone
    with pytest.raises(KeyboardInterrupt):
        vision.tower.encode([first], leave)
    assert vision.tower.encode([first], nothing) == alone


@pytest.mark.parametrize("model_type", ["idefics3", "qwen2_5_vl", "qwen3_5"])
def test_each_kind_of_cpu_gets_the_same_embeddings(saved, monkeypatch, model_type):
    """These three multiply in integers, by oneDNN, and by PyTorch's usual product."""
    reference, image = saved(model_type), noise(100, 70)
    expected = reference.prompt([user(image)]).embeddings().reshape(-1, 48)
    for features in {"avx2": True}, {"avx2": True, "avx512_f": True}, {}:
        monkeypatch.setattr(torch.cpu, "get_capabilities", features.copy)
        error = embed(load(reference.folder, DEFAULT), image) - expected
        assert np.linalg.norm(error) < 0.01 * np.linalg.norm(expected)


def test_the_identity_covers_preprocessing_and_arithmetic(saved, copied):
    folder, usual = copied("idefics3"), load(saved("idefics3").folder).identity
    assert load(folder).identity == usual
    update_json(folder / "preprocessor_config.json", size={"longest_edge": 95})
    scaled = load(folder).identity
    config = json.loads((folder / "config.json").read_text())["vision_config"]
    update_json(folder / "config.json", vision_config=config | {"layer_norm_eps": 1e-3})
    assert len({usual, scaled, load(folder).identity}) == 3


def without_tower_weights(folder, part="vision_model"):
    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if part not in name}
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (without_tower_weights, "lack the weights of its vision tower"),
        (lambda it: (it / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
    ],
)
def test_a_checkpoint_without_part_of_its_tower_serves_text(copied, caplog, damage, cause):
    damage(folder := copied("idefics3"))
    checkpoint = open_checkpoint(str(folder))
    with caplog.at_level(logging.INFO, "triolet"):
        assert open_tower(checkpoint, FLOAT32, 0) is None
        assert not caplog.messages
        assert open_tower(checkpoint, FLOAT32, 2048) is None
    (message,) = caplog.messages
    assert "only text" in message
    assert cause in message


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("idefics3", {"max_image_size": {"longest_edge": 40}}, "40 pixels is no multiple of 16"),
        ("idefics3", {"do_resize": False}, "do_resize is false"),
        ("idefics3", {"resample": 77}, "Unknown resampling filter"),
        ("qwen2_vl", {"patch_size": 14}, "patch_size of its preprocessor is not its tower's 4"),
        ("qwen2_vl", {"image_std": [1, 2]}, "std must have 3 elements"),
    ],
)
def test_wrong_preprocessing_is_refused_at_the_start(copied, model_type, changes, cause):
    update_json((folder := copied(model_type)) / "preprocessor_config.json", **changes)
    with pytest.raises(StartupError, match=f"{cause}.*--max-image-tokens 0"):
        load(folder)


def test_a_missing_tensor_is_named(copied):
    without_tower_weights(folder := copied("idefics3"), "connector")
    with pytest.raises(StartupError, match=r"lacks the tensor model\.connector"):
        load(folder)


def test_a_model_without_a_tower_here_imports_no_heavy_library(saved, tmp_path):
    script = """
import sys, attrs
from triolet.model._backends._provider import Compute
from triolet.model._encoders.vision._loading import open_tower
from triolet.model._sources._checkpoint import open_checkpoint
checkpoint = open_checkpoint(sys.argv[1])
for config in {"model_type": "llama"}, {"model_type": "gemma3", "vision_config": {"depth": 1}}:
    assert open_tower(attrs.evolve(checkpoint, config=config), Compute(), 2048) is None
assert not {"torch", "transformers", "PIL"} & sys.modules.keys()
"""
    command = [sys.executable, "-c", script, saved("idefics3").folder]
    (line,) = subprocess.run(command, check=True, capture_output=True).stderr.splitlines()
    assert b"the vision tower of 'gemma3' is not supported" in line
