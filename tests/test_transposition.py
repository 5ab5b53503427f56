"""Strided operands, which a CPU's printer loads as transposed squares or as shuffles."""

import numpy as np
import pytest

import ust


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int16"])
@pytest.mark.parametrize("rows", [5, 37, 150])
def test_operands_that_are_packed(dtype, rows, guarded):
    random = np.random.default_rng(rows)
    matrix = (random.integers(1, 3, (40, 23)) * (random.random((40, 23)) < 0.5)).astype(dtype)
    tensor, whole = ust.asarray(matrix, "csr"), random.integers(-3, 4, (rows, 23)).astype(dtype)
    alternate = np.repeat(whole.T, 2, axis=1)[:, :-1].copy()[:, ::2]
    for x in (whole.T, whole[::-1].T, alternate):
        np.testing.assert_array_equal(tensor @ x, matrix @ x)
        out = np.empty((rows, 40), dtype).T
        np.testing.assert_array_equal(ust.matmul(tensor, x, out=out), matrix @ x)


@pytest.mark.parametrize(
    "format", ["bitmap", "(i, j) -> (i: dense, j / 64: dense, j % 64: compressed)"]
)
def test_rows_in_panels_against_a_wide_operand(format, eager_threads):
    random = np.random.default_rng(0)
    matrix = random.integers(1, 4, (21, 300)) * (random.random((21, 300)) < 0.4).astype("float32")
    x = random.integers(-3, 4, (300, 130)).astype(matrix.dtype)
    tensor = ust.asarray(matrix, format)
    text = str(ust.plan(ust.matmul, tensor, x, target="avx512"))
    assert text.index("for j / 64") < text.rindex("for i")
    np.testing.assert_array_equal(tensor @ x, matrix @ x)
