"""Traced programs, evaluated by the reference, against the same programs run by NumPy."""

import math

import numpy as np
import pytest
import scipy.special
import torch
from reference import reference

import ust
from ust.codegen.expression import Reduce, nodes
from ust.tracing import trace

RNG = np.random.default_rng(0)
S, T = (RNG.normal(size=(4, 4)) * (RNG.random((4, 4)) < 0.5) for _ in range(2))
S[1], S[2] = 0, -1 - RNG.random(4)
X, V = RNG.normal(size=(4, 4)).astype(np.float32), RNG.normal(size=4)

SPARSE = [
    lambda s, t, x: s + t,
    lambda s, t, x: s * x * 2.5,
    lambda s, t, x: s / V[:, None],
    lambda s, t, x: s**2 + abs(t) ** 1.5,
    lambda s, t, x: (s > 0.5) | (t < s),
    lambda s, t, x: np.maximum(s, 0),
    lambda s, t, x: np.where(s > 0, x, 0),
    lambda s, t, x: np.hypot(s, t),
    lambda s, t, x: s // 0.3,
    lambda s, t, x: np.isinf(s),
    lambda s, t, x: s @ s @ s.T,
    lambda s, t, x: s * (x @ x.T),
    lambda s, t, x: np.einsum("ii->i", s),
    lambda s, t, x: (s[:, :, None] * t).max(1),
]
DENSE = [
    lambda s, t, x: s + 1,
    lambda s, t, x: s > -0.5,
    lambda s, t, x: s == t,
    lambda s, t, x: s**0,
    lambda s, t, x: np.cos(s),
    lambda s, t, x: s - s.max(1, keepdims=True),
    lambda s, t, x: s.min(0) * s.mean(1) + s.max(),
    lambda s, t, x: (x @ x) @ (x @ x).T,
    lambda s, t, x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6),
    lambda s, t, x: (s != 0).sum(0),
    lambda s, t, x: (s[None] * x[:, None]) @ V,
    lambda s, t, x: np.einsum("...j,kj,k", s, x, V),
    lambda s, t, x: np.einsum(s, [0, 1], x.sum(0, keepdims=True), [1, 2], [2]),
    lambda s, t, x: np.sum(np.abs(s * 1j + x)),
]


def traced(function, *operands):
    program = trace(function, *operands)
    return reference(program.formulas[0], program.operands)


@pytest.mark.parametrize("function", SPARSE + DENSE)
def test_a_program_means_what_it_does_in_numpy(function):
    result = traced(function, ust.asarray(S, "csr"), ust.asarray(T, "coo"), X)
    expected = function(S, T, X)
    assert (result.values.shape, result.values.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result.values, expected, rtol=1e-5, atol=1e-6)
    assert result.pattern.all() == (function in DENSE) or function is SPARSE[10]


def test_softmax_takes_only_the_masked_positions():
    result = traced(lambda x, m: ust.softmax(x * 1000, mask=m), X, ust.asarray(S, "csr"))
    with np.errstate(all="ignore"):
        expected = scipy.special.softmax(np.where(S != 0, X * 1000, -np.inf), axis=-1)
    np.testing.assert_allclose(result.values, np.nan_to_num(expected), atol=1e-6)
    assert (result.pattern == (S != 0)).all()


@pytest.mark.parametrize("semiring", ["min_plus", (ust.minimum, lambda a, b: a + b, math.inf)])
def test_a_semiring_skips_absent_entries(semiring):
    result = traced(lambda s: ust.matmul(s, V, semiring=semiring), ust.asarray(S, "csr"))
    np.testing.assert_array_equal(result.values, np.where(S != 0, S + V, np.inf).min(1))


def test_equal_subexpressions_are_equal():
    (formula,) = trace(lambda x: (x @ x + 0.5) * (x @ x + 0.5), X).formulas
    assert formula.value.operands[0] == formula.value.operands[1]
    assert sum(isinstance(node, Reduce) for node in nodes(formula.value)) == 1


def test_the_formula_depends_on_neither_sizes_nor_numbers():
    def formulas(shape, scale):
        return trace(lambda x: ust.softmax(x @ x.T * scale) @ x, np.ones(shape)).formulas

    assert formulas((4, 4), 0.5) == formulas((3, 7), 0.25)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint64"])
def test_clip_ignores_limits_beyond_the_type(dtype):
    x = np.array([[0, 5, 100]], dtype)
    for limits in [(-200, 7), (3, 300), (-1, 300)]:
        result = ust.asarray(ust.clip(ust.asarray(x, "csr"), *limits)).to_numpy()
        np.testing.assert_array_equal(result, x.clip(*limits), strict=True)


@pytest.mark.parametrize("function", [np.isinf, np.isfinite])
def test_a_huge_complex_value_is_finite(function):
    x = np.array([0, 1.7e308 + 1.7e308j, complex(np.inf, np.nan), complex(1, np.nan), np.inf])
    result = ust.asarray(function(ust.asarray(x, "coo"))).to_numpy()
    np.testing.assert_array_equal(result, function(x))


@pytest.mark.parametrize("single", ["int16", "float16", "float64", "complex128"])
@pytest.mark.parametrize("whole", ["bool", "int8", "float32"])
def test_a_torch_tensor_without_axes_promotes_as_in_torch(whole, single):
    x, y = torch.ones(2, dtype=getattr(torch, whole)), torch.ones((), dtype=getattr(torch, single))
    assert ust.multiply(x.to_sparse(), y).to_torch().dtype == (x * y).dtype
