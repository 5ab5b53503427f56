"""Random einsums over random formats, for operands and result, against dense NumPy."""

import os

import numpy as np
import pytest
import scipy.sparse as sp
from support import DTYPES, assert_same, assert_stores, pick, random_format, random_values
from test_properties import Draw

import ust

SEEDS = range(int(os.environ.get("UST_TEST_SEEDS", "40")))


@pytest.fixture(
    params=[(seed, "cpu") for seed in SEEDS] + [(s, "cuda") for s in SEEDS[::4]], ids=str
)
def draw(request):
    seed, device = request.param
    if device == "cuda":
        request.getfixturevalue("gpu")
    elif seed % 2:
        request.getfixturevalue("eager_threads")
    if seed % 3 == 2:
        request.getfixturevalue("interpreted")
    return Draw(seed, device)


def operand(draw, shape, dtype, sparse):
    if sparse and shape:
        return draw.tensor(shape, dtype)
    values = random_values(draw.rng, shape, dtype)
    return draw.array(values), values


def check(result, expected, format):
    expected = np.asarray(expected)
    if isinstance(result, ust.Tensor):
        assert format is None or result.format == format
        assert_stores(result, expected)
    else:
        assert format is None or format.is_strided
        assert_same(result, expected)


def test_einsum(draw):
    rng = draw.rng
    dtype = pick(rng, ["float32", "float64", "int32", pick(rng, DTYPES)])
    sizes = {label: pick(rng, [0, 1, *[2, 3, 4, 5, 7, 9] * 3]) for label in "ijkl"}
    terms = [
        "".join(rng.choice(list(sizes), pick(rng, [1, 2, 2, 2, 3]), replace=rng.random() < 0.15))
        for _ in range(pick(rng, [1, 2, 2, 2, 3, 3, 4]))
    ]
    if dtype in ("float16", "bfloat16"):  # which keeps every partial sum exact
        terms = [term[:2] for term in terms[:2]]
    used = sorted(set("".join(terms)))
    output = "".join(rng.permutation(used)[: rng.integers(min(len(used), 3) + 1)])
    operands, arrays = [], []
    for n, term in enumerate(terms):
        broadcast = pick(rng, term) if rng.random() < 0.1 else None
        shape = tuple(1 if label == broadcast else sizes[label] for label in term)
        ours, theirs = operand(draw, shape, dtype, n == 0 or rng.random() < 0.6)
        operands.append(ours)
        arrays.append(theirs.astype(complex if theirs.dtype.kind == "c" else np.int64))
    text = f"{','.join(terms)}->{output}"
    format = random_format(rng, len(output)) if output and rng.random() < 0.4 else None
    result = ust.einsum(text, *operands, format=format)
    check(result, np.einsum(text, *arrays).astype(dtype), format)


def test_elementwise_and_reduced(draw):
    rng = draw.rng
    dtype = pick(rng, ["float32", "float64", "int16", "int64"])
    shape = tuple(pick(rng, [1, 2, 3, 5, 9]) for _ in range(pick(rng, [1, 2, 2, 3])))
    other = tuple(pick(rng, [size, size, size, 1]) for size in shape[rng.integers(2) :])
    (a, x), (b, y) = draw.tensor(shape, dtype), operand(draw, other, dtype, rng.random() < 0.7)
    name = pick(rng, ["add", "subtract", "multiply", "maximum", "less", "not_equal", "equal"])
    result, expected = getattr(ust, name)(a, b), getattr(np, name)(x, y)
    check(result, expected, None)
    name, axis = pick(rng, ["sum", "max", "min"]), pick(rng, [None, *range(len(shape))])
    check(getattr(ust, name)(a, axis), getattr(np, name)(x, axis), None)


@pytest.mark.parametrize(
    "text", ["...j,...j", "ij,kj", "Ba,aB", "i...,i...->...", "ji", " i j , k j -> k i ", "ij,->"]
)
def test_notation(text):
    dense = np.arange(9.0).reshape(3, 3) % 4
    arrays = [dense, np.float64(2) if text.endswith(",->") else dense.T][: text.count(",") + 1]
    result = np.einsum(text, ust.asarray(arrays[0], "csr"), *arrays[1:], optimize=True)
    check(result, np.einsum(text, *arrays), None)


def test_sublists_and_out():
    dense, out = np.arange(6.0).reshape(2, 3), np.full(2, np.nan)
    assert ust.einsum(sp.csr_array(dense), [..., 1], dense[0], [1], [...], out=out) is out
    assert_same(out, dense @ dense[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ij", "for 1 operands, not 2"),
        ("ijk,j", r"operand 0 has shape \(2, 3\)"),
        ("ij,i", "i has extent 2 but also 3, in operand 1"),
        ("ii,j", "i has extent 2 but also 3, in operand 0"),
        ("ij,j->k", "has k but no operand does"),
        ("ij,j->ii", "more than once"),
        ("i1,j", "letters"),
        ("...j,j->", "needs ..."),
    ],
)
def test_bad_subscripts(text, message):
    with pytest.raises(ValueError, match=message):
        ust.einsum(text, sp.csr_array(np.ones((2, 3))), np.ones(3))


def test_a_product_of_unsorted_rows_is_sorted():
    right = sp.csr_array(np.array([[0.0, 3], [4, 0]]))
    assert_stores(ust.matmul(sp.csr_array(np.ones((1, 2))), right), np.array([[4.0, 3]]))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ([[1, 0]], [[0], [1]]),
        (np.ones((0, 3)), np.ones((3, 2))),
        (np.ones((2, 0)), np.ones((0, 3))),
    ],
)
def test_an_empty_product_has_no_entries(left, right):
    left, right = np.float32(left), np.float32(right)
    result = ust.asarray(left, "csr") @ ust.asarray(right, "csr")
    assert result.nnz == 0
    assert_stores(result, left @ right)


def test_a_sparse_result_too_large_for_memory_is_refused():
    column = ust.asarray(np.ones((300_000, 1)), "csr")
    with pytest.raises(MemoryError, match="GiB"):
        column @ column.T


def test_a_chain_never_forms_a_dense_matrix():
    size = 1_000_000
    eye, u = ust.asarray(sp.eye_array(size, format="csr")), np.ones((size, 2), np.float32)
    assert ust.einsum("ij,ik,jk->", eye, u, u) == 2 * size
    assert_same(ust.einsum("ik,jk,jl,l->i", u, u, eye, u[:, 0]), np.full(size, 2.0 * size))


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
@pytest.mark.parametrize(
    "text",
    ["ij,i->i", "ij,k->ik", "ij,ik->k", "ij,jk,kl->il", "ij,jk,il->kl", "ij,jk,kl,lm,im->i"],
)
def test_an_absent_factor_cancels_infinity_in_any_order_of_contraction(text, format):
    extents = {"i": 4, "j": 30, "k": 30, "l": 30, "m": 2}
    terms = text.partition("->")[0]
    pattern, *dense = (np.ones([extents[d] for d in term]) for term in terms.split(","))
    pattern[1], pattern[:, 2:] = 0, 0
    dense[-1][1] = np.inf
    is_infinite = np.einsum(text, pattern, *dense[:-1], np.isinf(dense[-1]), optimize=True) > 0
    finite = np.einsum(text, pattern, *dense[:-1], np.ones_like(dense[-1]), optimize=True)
    result = ust.einsum(text, ust.asarray(pattern, format), *dense)
    result = result.to_numpy() if isinstance(result, ust.Tensor) else result
    np.testing.assert_array_equal(result, np.where(is_infinite, np.inf, finite))


@pytest.mark.parametrize("text", ["i,j->j", "i,j->", "ij,k,kl->l", "ij,k,l,lm,m->"])
@pytest.mark.parametrize("entries", [0, 1])
def test_an_operand_without_entries_cancels_infinity(text, entries):
    first, *rest = ([3] * len(term) for term in text.partition("->")[0].split(","))
    sparse = ust.from_coords(np.zeros((len(first), entries), int), np.ones(entries), first)
    result = ust.einsum(text, sparse, *(np.full(shape, np.inf) for shape in rest))
    np.testing.assert_array_equal(result, np.inf if entries else 0)


@pytest.mark.parametrize("text", ["ij,kl", "ij,k", "i,j"])
def test_an_outer_product_past_memory_is_refused_without_counting(text):
    line = sp.coo_array(np.ones(10**6))
    operands = {"ij": sp.eye_array(10**6), "kl": sp.eye_array(10**6)}
    with pytest.raises(MemoryError, match="GiB"):
        ust.einsum(text, *(operands.get(term, line) for term in text.split(",")))


def test_a_broadcast_sum_past_memory_is_refused_without_counting():
    column = ust.asarray(np.ones((10**6, 1)), "csr")
    with pytest.raises(MemoryError, match="GiB"):
        column + column.T
