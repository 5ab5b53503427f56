"""Elementwise operations, reductions, semirings and traced functions, against NumPy and SciPy."""

import math
import operator

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
import scipy.special
import torch
from support import assert_same, assert_stores, random_values

import ust
from ust.codegen.tracing.elementwise import FUNCTIONS

RNG = np.random.default_rng(0)
S, T = (random_values(RNG, (6, 7), "float64", 0.6) / 4 for _ in range(2))
S[1], S[2] = 0, -0.25 - RNG.integers(2, size=7) / 4
X, V = RNG.integers(1, 5, (6, 7)) / 2, RNG.integers(1, 5, 7) / 2
ORACLES = {
    "erf": scipy.special.erf,
    "sigmoid": scipy.special.expit,
    "silu": lambda x: x * scipy.special.expit(x),
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def csr(dense):
    return ust.asarray(dense, "csr")


def dense_of(result):
    return result.to_numpy() if isinstance(result, ust.Tensor) else np.asarray(result)


def assert_close(result, expected, sparse):
    assert isinstance(result, ust.Tensor) == sparse
    found = dense_of(result)
    assert (found.shape, found.dtype) == (np.shape(expected), expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_function_is_sparse_exactly_if_it_keeps_zero(name):
    oracle = ORACLES.get(name) or getattr(np, name)
    operands = [S, T][: getattr(oracle, "nin", 1)]
    if name.startswith("bitwise") or name == "invert":
        operands = [(4 * each).astype(np.int16) for each in operands]
    expected, sparse = oracle(*operands), not oracle(*(each[0, :1] * 0 for each in operands))[0]
    if name in ("divide", "floor_divide", "remainder"):  # an absent numerator gives zero
        expected, sparse = np.where(S != 0, expected, 0), True
    if name == "atan2":  # an absent zero has no sign
        expected = oracle(S + 0.0, T + 0.0)
    assert_close(getattr(ust, name)(*map(csr, operands)), expected, sparse)


@pytest.mark.parametrize(
    ("function", "sparse"),
    [
        *((lambda a, n=n: a**n, n > 0) for n in (0, 1, 2, 3, 4, 4.0)),
        *((lambda a, n=n: a > n, n >= 0) for n in (0.25, -0.3, 0, 7)),
        (lambda a: a == 0.25, True),
        (lambda a: a != 0.25, False),
        (lambda a: 3 - a, False),
        (lambda a: a + 0, True),
        (lambda a: a * 2**70, True),
        (lambda a: -a * 2.5 / 3, True),
        (lambda a: X * a, True),
        (lambda a: a / V, True),
        (lambda a: X - a, False),
        (lambda a: a * X[:, :1], True),
        (lambda a: a * [1, 2, 3, 4, 5, 6, 7], True),
        (lambda a: a * np.float32(2) * 1j, True),
        (lambda a: np.clip(a, -0.3, 0.3), True),
        (lambda a: np.clip(a, 0.1, None), False),
        (lambda a: np.where(a > 0, a, 0), True),
        (lambda a: np.where(a, 1.0, X), False),
        (lambda a: np.sin(a) + scipy.special.erf(a), True),
        (lambda a: np.abs(a * (1 + 2j)).real, True),
        (lambda a: (a * (1 + 2j)).conj().imag, True),
        (lambda a: a.astype("int8"), True),
        (lambda a: np.tril(a, 1) - np.triu(a, -2), True),
        (lambda a: np.add.reduce(a), False),
        (lambda a: np.count_nonzero(a, axis=1), False),
        (lambda a: np.dot(a, V), False),
        (lambda a: np.transpose(np.copy(a)), True),
    ],
)
def test_operators_and_numpys_protocols(function, sparse):
    assert_close(function(csr(S)), function(S), sparse)


def test_sparse_operands_broadcast():
    assert_close(csr(S) + csr(T[:1]), S + T[:1], True)
    assert_close(csr(S[:, :1]) * csr(T[:1]), S[:, :1] * T[:1], True)
    assert_close(csr(S[:1]) * X, S[:1] * X, True)
    with pytest.raises(ValueError, match=r"\(6, 7\) and \(7, 6\) do not broadcast"):
        csr(S) + csr(S.T)


def test_an_absent_factor_or_numerator_gives_zero_even_against_nan():
    a = csr(np.array([[0, 2.0]]))
    assert_stores(a * math.inf, np.array([[0, math.inf]]))
    assert_stores(a * np.array([np.nan, 3]), np.array([[0, 6.0]]))
    assert_stores(a / 0, np.array([[0, math.inf]]))


def test_duplicates_add_up_before_anything_nonlinear():
    a = sp.csr_array(([1.0, 2, -4], [0, 0, 0], [0, 3]), shape=(1, 2))
    assert_stores(ust.abs(a), np.array([[1.0, 0]]))
    assert_stores(ust.multiply(a, a), np.array([[1.0, 0]]))
    assert (ust.max(a), ust.min(a), ust.asarray(a)[0, 0]) == (0, -1, -1)
    assert a.data.tolist() == [1, 2, -4]


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_reductions_count_absent_entries_as_zero(name, axis):
    assert_close(getattr(csr(S), name)(axis), getattr(S, name)(axis), False)
    narrow, options = (200 * S).astype(np.int8), {"axis": axis, "keepdims": True}
    expected = getattr(narrow, name)(**options)
    assert_close(getattr(np, name)(ust.asarray(narrow, "coo"), **options), expected, False)


def test_a_total_is_a_scalar():
    assert type(csr(S).sum()) is np.float64


@pytest.mark.parametrize("name", ["sum", "max"])
def test_a_reduction_that_leaves_two_sparse_axes_is_sparse(name):
    cube = -abs(random_values(RNG, (4, 2, 5), "float32", 0.7))
    assert_close(getattr(ust, name)(ust.asarray(cube, "csf"), 1), getattr(np, name)(cube, 1), True)
    assert_close(
        getattr(ust, name)(ust.asarray(cube, "csf"), [0, 1]), getattr(np, name)(cube, (0, 1)), False
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_summed_in_float32(dtype):
    assert_same(np.asarray(csr(np.ones((1, 4096), dtype)).sum()), np.array(4096, dtype))
    assert (csr(np.array([[0.1, 0]], dtype)) == 0.1).sum() == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(axis):
    logits = 1000 * X
    expected = scipy.special.softmax(np.where(S != 0, logits, -1e30), axis) * (S != 0)
    assert_close(ust.softmax(logits, axis, mask=csr(S)), expected, True)
    assert_close(ust.softmax(logits, axis, mask=S != 0), expected, False)
    assert_close(csr(S).softmax(axis), scipy.special.softmax(S, axis), False)


def test_results_follow_the_library_of_the_operands():
    a, x = csr(S.astype(np.int64)), torch.tensor(X, dtype=torch.float32)
    assert (x * a).dtype == np.float32
    assert ((x + a).dtype, (X.astype("f4") + a).dtype) == (torch.float32, np.float64)
    torch.testing.assert_close(ust.gelu(x), torch.nn.functional.gelu(x))
    torch.testing.assert_close(ust.sum(x.to_sparse_csr(), 0), x.sum(0))
    torch.testing.assert_close(x.double() @ csr(S).T, torch.tensor(X @ S.T))
    assert_close(sp.csr_array(T) @ csr(S).T, T @ S.T, True)
    assert_close(sp.csr_array(T) - csr(S), T - S, True)
    assert_close(sp.csr_array(T) * csr(S), T * S, True)


def test_out_and_format():
    total = X.copy()
    total += csr(S)
    assert_same(total, X + S)
    assert ust.multiply(csr(S), total, out=total) is total
    assert_same(total, S * (X + S) + 0)
    assert ust.add(csr(S), csr(T), format="dcsc").format == ust.TensorFormat("dcsc")
    assert_close(ust.matmul(csr(S), csr(T).T, format="dense"), S @ T.T, False)
    assert_close(ust.matmul(csr(S), X.T, format="csr"), S @ X.T, True)


SEMIRINGS = {
    "min_plus": (np.minimum, np.add, np.inf),
    "max_times": (np.maximum, np.multiply, -np.inf),
    "max_min": (np.maximum, np.minimum, -np.inf),
    "or_and": (np.logical_or, np.logical_and, False),
    "plus_second": (np.add, lambda a, b: b + 0 * a, 0),
    "plus_pair": (np.add, lambda a, b: 1 + 0 * a * b, 0),
    "max_first": (np.maximum, lambda a, b: a + 0 * b, -np.inf),
    (ust.hypot, lambda a, b: abs(a - b), 0): (np.hypot, lambda a, b: abs(a - b), 0),
}


@pytest.mark.parametrize("semiring", SEMIRINGS, ids=lambda each: str(each)[:12])
def test_a_semiring_skips_absent_entries(semiring):
    add, multiply, identity = SEMIRINGS[semiring]

    def expected(other, present):
        return add.reduce(multiply(S[:, None], other), -1, where=present, initial=identity)

    ours, both = S[:, None] != 0, (S[:, None] != 0) & (T != 0)
    assert_close(ust.matmul(csr(S), X.T, semiring=semiring), expected(X, ours), False)
    result = ust.einsum("ik,jk", csr(S), csr(T), semiring=semiring)
    assert_close(result, np.where(both.any(-1), expected(T, both), False), True)
    assert result.nnz == both.any(-1).sum()
    result = ust.matmul(csr(S), csr(T.T), semiring=semiring, format="dense")
    assert_close(result, expected(T, both), False)


def test_prologs_see_stored_values_and_the_epilog_comes_last():
    out, bias = np.ones((6, 6)), np.arange(6.0)
    prolog = {"a": lambda a: a + 1, "b": np.sqrt}
    ust.matmul(csr(S), X.T, out, 2, -3, prolog=prolog, epilog=lambda y: ust.relu(y - bias))
    expected = 2 * np.where(S != 0, S + 1, 0) @ np.sqrt(X.T) - 3
    np.testing.assert_allclose(out, np.maximum(expected - bias, 0))
    result = ust.matmul(csr(S), csr(T).T, alpha=2, epilog=ust.cos)
    assert_close(result, np.cos(2 * S @ T.T) * ((S != 0) @ (T != 0).T), True)


def test_a_captured_value_is_never_stale_and_compiles_nothing():
    a, state = csr(S), {"scale": 0.5}

    def scaled(value):
        return value * state["scale"]

    def results():
        return a.map(scaled), ust.matmul(a, V, epilog=scaled), a * state["scale"]

    results()
    compiled, state["scale"] = ust.cache.info().compiled, 7.5
    for result, expected in zip(results(), (S, S @ V, S)):
        np.testing.assert_allclose(dense_of(result), 7.5 * expected)
    assert ust.cache.info().compiled == compiled


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "ell", "bitmap"])
def test_map(format):
    a, (rows, columns) = ust.asarray(S, format), np.indices(S.shape)
    expected = np.where(S != 0, S + 10 * rows + columns, 0)
    assert_close(a.map(lambda v, i, j: v + 10 * i + j, coordinates=True), expected, True)
    assert_close(a.map(lambda v: 1), (S != 0).astype(int), True)
    before = a @ V
    assert a.map(lambda v, i, j: v + 10 * i + j, coordinates=True, inplace=True) is a
    assert_same(a @ V, expected @ V)
    assert_same(before, S @ V)


def test_map_in_place_writes_to_the_source():
    matrix, dense = sp.csr_array(S), X.copy()
    ust.asarray(matrix).map(ust.square, inplace=True)
    ust.asarray(dense).T.map(lambda v, i, j: v + i, coordinates=True, inplace=True)
    assert_same(matrix.toarray(), S**2)
    assert_same(dense, X + np.arange(7))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.map(lambda v: math.tanh(v)), "ust.tanh for math.tanh"),
        (lambda a: a.map(math.sin), "ust.sin"),
        (lambda a: a.map(lambda v: v if v > 0 else 0), "ust.where"),
        (lambda a: ust.matmul(a, V, epilog=lambda y: max(y, 0)), "ust.maximum"),
        (lambda a: a.map(lambda v: None), "must return one value"),
        (lambda a: a.map(lambda v: v * 1j, inplace=True), "cannot hold"),
        (lambda a: ust.matmul(a, V, prolog=abs), 'maps "a" or "b"'),
        (lambda a: ust.matmul(a, V, semiring="tropical"), "min_plus"),
        (lambda a: ust.matmul(a, V, semiring=(min, max)), "identity"),
        (lambda a: ust.matmul(a, a), "7 columns, but the right has 6 rows"),
        (lambda a: (a > 0) - (a > 1), "not defined for booleans"),
        (lambda a: a & a, "not defined for floats"),
        (lambda a: a.astype("int8") * 300, "300 does not fit int8"),
        (lambda a: a.astype("int8") ** -1, "negative powers"),
        (lambda a: a[:0].max(0), "empty axis"),
        (lambda a: a.sum(2), "out of bounds"),
        (lambda a: ust.exp(a, out=np.empty(3)), r"out has shape \(3,\)"),
        (lambda a: ust.exp(a, out=np.empty((6, 7), int)), "cannot hold"),
        (lambda a: a * np.ma.array(X), "mask would be ignored"),
        (lambda a: a + "1", "unsupported operand"),
        (lambda a: bool(a > 0), "ambiguous"),
        (lambda a: np.linalg.inv(a), "no implementation"),
    ],
)
def test_errors_name_the_remedy(call, message):
    with pytest.raises((TypeError, ValueError, OverflowError), match=message):
        call(csr(S))


@pytest.mark.parametrize("function", [ust.exp, lambda a: a + 1, lambda a: operator.eq(a, 0)])
def test_a_dense_result_too_large_for_memory_is_refused(function):
    with pytest.raises(MemoryError, match="GiB"):
        function(ust.from_coords([[1], [2]], [1.0], (2**24, 2**24)))


@pytest.mark.parametrize("tuned", [False, True])
def test_scipys_solvers_take_a_tensor(tuned):
    matrix = sp.diags_array([-1, 3.0, -1], offsets=[-1, 0, 1], shape=(30, 30)).tocsr()
    b, dense, linalg = np.arange(30.0), matrix.toarray(), scipy.sparse.linalg
    a = ust.tune(matrix, b, budget=0.05) if tuned else ust.asarray(matrix)
    for solve in (linalg.cg, linalg.gmres, linalg.lsqr):
        np.testing.assert_allclose(solve(a, b)[0], np.linalg.solve(dense, b), rtol=1e-3)
    largest = np.linalg.eigvalsh(dense)[-2:]
    np.testing.assert_allclose(linalg.eigsh(a, 2)[0], largest)
    np.testing.assert_allclose(np.sort(linalg.svds(a, 2)[1]), largest)


def test_rmatvec_conjugates():
    z, u = S + 1j * T, X[:, 0] - 1j
    assert_same(csr(z).rmatvec(u), z.conj().T @ u)


def test_a_star_that_scipy_reads_as_a_matrix_product_is_refused():
    square = np.eye(3) + 1
    tensor = ust.asarray(square, "csr")
    with pytest.raises(TypeError, match="write `@`"):
        sp.csr_matrix(square) * tensor
    np.testing.assert_array_equal((sp.csr_array(square) * tensor).to_numpy(), square * square)


def test_an_axis_may_be_an_array():
    np.testing.assert_allclose(ust.asarray(S, "csr").sum(np.array(1)), S.sum(1))


@pytest.mark.parametrize("name", ["less", "greater_equal", "equal", "not_equal"])
def test_signed_and_unsigned_integers_compare_exactly(name):
    signed = np.array([[2**63 - 1, 2**53 + 1, -1, 0, 0, -(2**63)]])
    unsigned = np.array([[2**63, 2**53, 2**64 - 1, 0, 5, 0]], np.uint64)
    pairs = [(signed, unsigned), (unsigned, signed), (unsigned, -1), (signed, 2**63)]
    for left, right in pairs:
        for wrap in (np.asarray, lambda x: ust.asarray(x, "csr")):
            result = getattr(ust, name)(wrap(left), wrap(right) if np.ndim(right) else right)
            expected = getattr(np, name)(left, right)
            np.testing.assert_array_equal(ust.asarray(result).to_numpy(), expected, strict=True)
