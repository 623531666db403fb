"""Products on GGUF's quantized types, against the ``gguf`` package's own dequantization."""

import gguf
import numpy as np
import pytest

from tests.checkpoints import TINY_CONFIG, describe
from triolet.model._backends.cpu import _products
from triolet.model._backends.cpu._layout import Layout
from triolet.model._backends.cpu._team import Team
from triolet.model._backends.cpu.formats._gguf_types import GGUF_TYPES
from triolet.model._backends.cpu.formats._levels import level_format
from triolet.model._native import _jit

OUTPUTS = 40  # That is one strip, and a part of another.


def widen(stored, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(stored, gguf.GGMLQuantizationType[name])


def random_rows(name, num_inputs, rng):
    """Every bit is random, but for bundles that would be too large to sum."""
    bundle_values, bundle_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    count = OUTPUTS * num_inputs // bundle_values
    bundles = rng.integers(256, size=(8 * count, bundle_bytes), dtype=np.uint8)
    return bundles[np.abs(widen(bundles, name)).max(axis=1) < 1e6][:count].reshape(OUTPUTS, -1)


class Head:
    """A model's head in one type, with the kernels that work on it."""

    def __init__(self, kind, stored, num_inputs):
        model = describe(TINY_CONFIG | {"vocab_size": OUTPUTS, "hidden_size": num_inputs})
        packed = level_format(kind)
        self.state = state = Layout(model, {it: {it: packed} for it in model.linears}).make_state(
            Team(1)
        )
        self.kernels = {
            name: _jit.compiled(kernel, *examples)
            for name, (kernel, examples) in _products.list_kernels(state, packed).items()
        }
        self.kind, self.matrix = kind, state.matrices[0]
        self.kernels["pack"](kind, state.weights, self.matrix, 0, stored)

    def read_row(self, output):
        strip, lane = divmod(output, 32)
        word = (strip + lane // 16 * 2) * self.matrix["lines"] * 16 + lane % 16
        row = np.empty(self.state.hidden.shape[1], np.float32)
        self.kernels["unpack_row"](self.kind, self.state.weights, word, row)
        return row

    def multiply(self, x):
        state, out = self.state, np.full((len(x), 64), np.nan, np.float32)
        for row, values in enumerate(x):
            self.kernels["encode"](state.inputs, row, values, len(values))
        for strip in range(2):
            job = strip, 0, len(x)
            self.kernels["multiply_strip"](
                self.kind, state.inputs, state.weights, out, self.matrix, job
            )
        return out[:, :OUTPUTS]


@pytest.fixture(scope="module", params=GGUF_TYPES, ids=lambda kind: kind.name)
def weights(request):
    """The inputs are enough for one whole piece of a strip, and a part of another."""
    stored = random_rows(request.param.name, 768, np.random.default_rng(0))
    return Head(request.param, stored, 768), widen(stored, request.param.name)


def test_every_weight_is_the_files_own(weights):
    head, expected = weights
    assert np.array_equal([head.read_row(output) for output in range(OUTPUTS)], expected)


def test_products_match_where_the_inputs_need_no_rounding(weights):
    head, values = weights
    rng = np.random.default_rng(1)
    x = rng.integers(-127, 128, size=(20, 24, 32))
    x[:, :, 5] = 127
    x[0], x[1] = 127, -127  # These would overflow sums that are kept in too few bits.
    x = (x * 2.0 ** rng.integers(-3, 3, size=(20, 24, 1))).reshape(20, -1)
    errors = head.multiply(x.astype(np.float32)) - x @ values.T
    assert np.abs(errors / (np.abs(x) @ np.abs(values).T)).max() < 1e-6


def test_the_number_of_rows_changes_no_bit(weights):
    head, _ = weights
    x = np.random.default_rng(2).standard_normal((20, 768), np.float32)
    together = head.multiply(x)
    for count in range(1, 14):
        assert np.array_equal(head.multiply(x[-count:]), together[-count:])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(weights, value):
    head, _ = weights
    x = np.ones((3, 768), np.float32)
    x[1, 100] = value
    assert np.isfinite(head.multiply(x)).tolist() == [[it] * OUTPUTS for it in (True, False, True)]
