"""A tower's matrices in 16-bit integers, against products in float64."""

import numpy as np
import pytest

from triolet.model._backends.cpu.formats._int16 import Int16Matrix


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (32, 64), (50, 200)])
@pytest.mark.parametrize("with_gelu", [False, True])
def test_products_are_close_and_each_row_is_computed_alone(outputs, inputs, with_gelu):
    weight, bias, rows = normal(outputs, inputs), normal(outputs), normal(20, inputs)
    matrix = Int16Matrix(weight, bias)
    x = rows.astype(np.float64) @ weight.T + bias
    if with_gelu:
        x *= (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    whole = matrix.multiply(rows, with_gelu=with_gelu)
    assert np.linalg.norm(whole - x) < 4e-4 * np.linalg.norm(x)
    for count in range(1, 10):
        part = matrix.multiply(rows[-count:], with_gelu=with_gelu)
        np.testing.assert_array_equal(part, whole[-count:])


def test_the_largest_sums_do_not_overflow_and_nan_stays_in_its_row():
    rows = np.repeat(np.float32([[3], [-1e20], [0], [1], [1]]), 128, axis=1)
    rows[3, 70], rows[4, 0] = np.nan, np.inf
    result = Int16Matrix(np.full((1, 128), 7, np.float32), None).multiply(rows, with_gelu=False)
    np.testing.assert_allclose(result[:3, 0], 7 * 128 * rows[:3, 0], rtol=1e-5)
    assert not np.isfinite(result[3:]).any()
