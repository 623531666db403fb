"""Whole models from GGUF files, on the cpu back end."""

import itertools

import numpy as np
import pytest

from tests.gguf_files import make_tiny_gguf
from tests.model.reference import reference_logits
from tests.model.steps import all_logits, loaded, random_tokens, span, step
from triolet.model._backends.cpu.formats._gguf_types import GGUF_TYPES

SHAPE = {"vocab_size": 333, "num_hidden_layers": 3, "num_key_value_heads": 2}
TOKENS = random_tokens(150)


def make_file(folder, *types, **changes):
    """The matrices take the types by turns, so that those of one product differ too."""
    turns = itertools.cycle(types)
    return make_tiny_gguf(folder / "tiny.gguf", lambda _: next(turns), **SHAPE | changes)


@pytest.fixture(scope="module")
def mixed_file(tmp_path_factory):
    types = *(kind.name for kind in GGUF_TYPES), "F16", "BF16", "F32"
    return make_file(tmp_path_factory.mktemp("mixed"), *types, attention_bias=True)


@pytest.fixture(scope="module")
def model(mixed_file):
    with loaded(mixed_file, backend="cpu", threads=2) as model:
        yield model


def assert_close_to_float32(model, file, tolerance=0.03):
    expected = reference_logits(file, TOKENS)
    assert (all_logits(model, TOKENS) - expected).std() < tolerance * expected.std()


def test_a_file_may_mix_every_type_with_floats(model, mixed_file):
    assert all(kind.name in model.description for kind in GGUF_TYPES)
    assert_close_to_float32(model, mixed_file)


def test_chunks_company_threads_and_a_cached_prefix_change_no_bit(model, mixed_file):
    expected = all_logits(model, TOKENS)
    for chunk in 1, 2, 5, 63:
        np.testing.assert_array_equal(all_logits(model, TOKENS, chunk), expected)
    with loaded(mixed_file, backend="cpu", threads=3) as other:
        crowd = step(span(random_tokens(77, seed=1), blocks=20), span(TOKENS, draws=4))
        np.testing.assert_array_equal(other.logits(crowd)[1:], expected[-4:])
        cached = span(TOKENS, start=144, blocks=[*range(9), 40], draws=6)
        np.testing.assert_array_equal(other.logits(step(cached)), expected[-6:])


def test_the_weights_take_about_the_size_of_the_file(tmp_path, caplog):
    file = make_file(tmp_path, "Q4_K", "Q6_K", "Q4_0", "MXFP4", vocab_size=320)
    with loaded(file, backend="cpu") as model:
        assert model.weight_bytes == pytest.approx(file.stat().st_size, rel=0.04)
    assert "widened" not in caplog.text


def test_rows_that_end_within_a_chunk_and_parts_that_end_within_a_strip(tmp_path, caplog):
    """Keys are 24 outputs, which the values in another type can't follow, so both are widened."""
    shape = {"hidden_size": 96, "intermediate_size": 160, "num_key_value_heads": 1}
    file = make_file(tmp_path, "Q5_0", "Q8_0", **shape)
    with loaded(file, backend="cpu") as model:
        assert_close_to_float32(model, file)
    assert "Q5_0, Q8_0 are widened to bfloat16" in caplog.text


@pytest.mark.parametrize(
    ("compute", "dtype"),
    [({"backend": "cpu"}, "bfloat16"), ({"backend": "cpu", "quantize": "int8"}, "int8")],
)
def test_a_type_without_kernels_is_widened_and_the_log_says_so(compute, dtype, tmp_path, caplog):
    def type_of(name):
        return "IQ3_S" if "down" in name else "Q4_K"

    file = make_tiny_gguf(tmp_path / "tiny.gguf", type_of, **SHAPE)
    with loaded(file, **compute) as model:
        [line] = [each for each in caplog.messages if "widened" in each]
        assert f"the weights in IQ3_S are widened to {dtype}, so they take" in line
        assert_close_to_float32(model, file, tolerance=0.06)


def test_the_torch_back_end_says_that_it_widens_every_type(tmp_path, caplog):
    with loaded(make_file(tmp_path, "Q4_K", "Q6_K"), backend="torch", device="cpu"):
        assert "the weights in Q4_K, Q6_K are widened to float32" in caplog.text
