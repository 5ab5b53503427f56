"""Dispatch to cuSPARSE, against a mock of its bindings."""

import gc
import itertools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import mock_cusparse
import numpy as np
import pytest

import ust
from ust.formats.dtypes import accumulator_type
from ust.formats.format import as_format
from ust.interop.numpy_arrays import NUMPY
from ust.planner import memory
from ust.planner.nvidia.cusparse import match
from ust.products import Options, product

COLUMN_COO = "(i, j) -> (j: compressed(nonunique), i: singleton)"
COLUMN_BSC = "(i, j) -> (j / 2: dense, i / 2: compressed, j % 2: dense, i % 2: dense)"


class DeviceArray(np.ndarray):
    device = SimpleNamespace(id=0)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)


class Cuda:
    """The part of `cupy.cuda` that dispatch uses."""

    def __init__(self, driver):
        self.driver, self.capturing, self.current, self.allocations = driver, set(), None, []
        self.runtime = SimpleNamespace(streamIsCapturing=self.capturing.__contains__)
        self.Stream = SimpleNamespace(from_external=self.using)

    @contextmanager
    def using(self, stream):
        version, self.current = stream.__cuda_stream__()
        assert version == 0
        yield
        self.current = None

    def alloc(self, size):
        assert not self.capturing or self.driver.mode.name.endswith("RELAXED")
        self.allocations.append(self.current)
        owner = np.zeros(size, np.uint8)
        return SimpleNamespace(ptr=owner.ctypes.data, owner=owner)


@pytest.fixture(autouse=True)
def library(monkeypatch):
    return mock_cusparse.install(monkeypatch)


@pytest.fixture(autouse=True)
def cuda(monkeypatch, library):
    cuda = Cuda(library.driver)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    return cuda


def numbers(shape, dtype="f4", seed=0):
    """Small integers, whose sums of products are exact in every type."""
    real, imaginary = np.random.default_rng(seed).integers(-2, 3, (2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def laid_out(array, layout):
    order = "F" if "column" in layout else "C"
    padding = 3 * ("padded" in layout)
    whole = np.full([size + padding for size in array.shape], 7, array.dtype, order)
    part = whole[tuple(map(slice, array.shape))]
    part[...] = array
    return part


def stored(dense, format="csr", index="i4"):
    storage = ust.asarray(dense, format=format)._current().storage
    indices = tuple(
        {name: array.astype(index).view(DeviceArray) for name, array in level.items()}
        for level in storage.indices
    )
    return replace(storage, indices=indices, val=storage.val.copy().view(DeviceArray))


def problem_of(sparse, x, out=None, on_left=True, factors=(), compute=None):
    kinds = (int if name in factors else None for name in ("alpha", "beta"))
    return product(sparse, on_left, NUMPY, x, out, Options(*kinds, compute)).problem


def check(dense, sparse, x, on_left=True, layout="row", out_type=None, **factors):
    wide, operand = dense.astype("c16"), x.astype("c16")
    product = wide @ operand if on_left else operand @ wide
    before = numbers(product.shape, out_type or x.dtype, 2)
    expected = factors.get("alpha", 1) * product + factors.get("beta", 0) * before.astype("c16")
    for deterministic, preprocess in itertools.product((False, True), repeat=2):
        out = laid_out(before if "beta" in factors else np.full_like(before, np.nan), layout)
        problem = problem_of(sparse, x, out, on_left, factors)
        routine = match(problem, deterministic)
        if deterministic and "no deterministic" in str(routine):
            continue
        assert not isinstance(routine, str), routine
        scalars = map(problem.assignment.dtype.type, factors.values())
        routine.bind(preprocess)(5, x.ctypes.data, out.ctypes.data, *scalars)
        np.testing.assert_array_equal(out.astype("c16"), expected)
        assert (out.base == 7).sum() - (out == 7).sum() == out.base.size - out.size


LAYOUTS = ["row", "column", "padded row", "padded column"]
SIDES = [
    *itertools.product(["csr", "csc", "coo", COLUMN_COO], [True, False]),
    ("bsr(2, 2)", True),
    (COLUMN_BSC, False),
]


@pytest.mark.parametrize("index", ["i4", "i8"])
@pytest.mark.parametrize(("format", "on_left"), SIDES)
def test_formats_sides_and_layouts(format, on_left, index):
    dense = numbers((6, 8))
    sparse, inner = stored(dense, format, index), dense.shape[on_left]
    check(dense, sparse, numbers((inner,), seed=1), on_left)
    check(dense, sparse, numbers((inner, 1) if on_left else (1, inner), seed=1), on_left)
    x = numbers((inner, 5) if on_left else (5, inner), seed=1)
    for x_layout, out_layout in itertools.product(LAYOUTS, repeat=2):
        check(dense, sparse, laid_out(x, x_layout), on_left, out_layout)


@pytest.mark.parametrize("shape", [(1, 7), (7, 1)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_single_row_or_column(shape, layout):
    dense = numbers(shape)
    check(dense, stored(dense), laid_out(numbers((shape[1], 4)), layout), layout=layout)


@pytest.mark.parametrize("factors", [{}, {"alpha": 2}, {"beta": -3}, {"alpha": -2, "beta": 3}])
@pytest.mark.parametrize("columns", [(), (3,)])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "f2", np.dtype("bfloat16")])
def test_types_and_factors(dtype, columns, factors):
    dense, x = numbers((6, 8), dtype), numbers((8, *columns), dtype, 1)
    check(dense, stored(dense), x, **factors)
    check(dense, stored(dense), x, out_type=accumulator_type(x.dtype), **factors)


def test_a_transpose_does_not_conjugate():
    dense = numbers((6, 8), "c8")
    check(dense, stored(dense), numbers((3, 6), "c8"), False, alpha=1j, beta=1 - 1j)


@pytest.mark.parametrize(
    ("format", "shape", "layout", "usual", "repeatable"),
    [
        ("csr", (8,), "row", "SpMV (CSR) with CSR_ALG1", "CSR_ALG2"),
        ("coo", (8,), "row", "SpMV (COO) with COO_ALG1", "COO_ALG2"),
        ("csr", (8, 3), "row", "SpMM (CSR) with CSR_ALG2", "CSR_ALG3"),
        ("csr", (8, 3), "column", "SpMM (CSR) with CSR_ALG1", "CSR_ALG3"),
        ("coo", (8, 3), "row", "SpMM (COO) with COO_ALG4", "COO_ALG2"),
        ("coo", (8, 3), "column", "SpMM (COO) with COO_ALG1", "COO_ALG2"),
        ("bsr(2, 2)", (8, 3), "row", "SpMM (BSR) with BSR_ALG1", "BSR_ALG1"),
        ("csc", (8,), "row", "SpMV (CSR, transposed) with CSR_ALG1", "for a transpose"),
    ],
)
def test_algorithms(format, shape, layout, usual, repeatable):
    problem = problem_of(stored(numbers((6, 8)), format), laid_out(numbers(shape), layout))
    assert str(match(problem, False)) == f"cuSPARSE {usual}"
    assert str(match(problem, True)).endswith(repeatable)


def refusal(sparse, x, deterministic=False, **options):
    reason = match(problem_of(sparse, x, **options), deterministic)
    assert isinstance(reason, str)
    return reason


@pytest.mark.parametrize(
    ("format", "reason"),
    [
        *itertools.product(["dcsr", "dia", "bsr(2, 4)", "bsr(1, 1)", "bsc(2, 2)"], ["takes CSR"]),
        ("bsr(4, 4)", "divide the shape"),
        (COLUMN_BSC, "transpose of BSR"),
    ],
)
def test_other_formats_are_refused(format, reason):
    assert reason in refusal(stored(numbers((6, 8)), format), numbers((8,)))


@pytest.mark.parametrize("flaw", ["unordered", "nonunique"])
def test_unsorted_and_duplicate_entries_are_refused(flaw):
    format = as_format(f"(i, j) -> (i: dense, j: compressed({flaw}))", 2)
    assert "sorted" in refusal(replace(stored(numbers((6, 8))), format=format), numbers((8,)))


def test_doubtful_sparse_operands_are_refused():
    dense, x = numbers((6, 8)), numbers((8,))
    sparse = stored(dense)
    assert "empty" in refusal(stored(0 * dense), x)
    assert "batches" in refusal(stored(numbers((2, 6, 8))), x)
    assert "single sparse matrix" in refusal(stored(x, "coo"), dense.T)
    assert "int32" in refusal(stored(dense, index="u2"), x)
    mixed = ({}, {**sparse.indices[1], "pos": sparse.indices[1]["pos"].astype("i8")})
    assert "int64 and int32" in refusal(replace(sparse, indices=mixed), x)
    doubled = sparse.val.repeat(2)
    for values in (doubled[::2], doubled[1 : sparse.val.size + 1]):
        assert "contiguous and aligned" in refusal(replace(sparse, val=values), x)


def test_doubtful_dense_operands_are_refused():
    sparse, x = stored(numbers((6, 8))), numbers((8, 4))
    assert "empty" in refusal(sparse, x[:, :0])
    assert "batches" in refusal(sparse, numbers((2, 8, 4)))
    for strided in (x[::-1], x[:, ::2], x[:, 0], x[:, :1], np.broadcast_to(x[0], x.shape)):
        assert "strides" in refusal(sparse, strided)
    assert "of out" in refusal(sparse, x, out=numbers((6, 8))[:, ::2])
    assert "columns" in refusal(sparse, memory.layout((8, 2**20), x.dtype, (0, 1)))
    assert "too large" in refusal(sparse, memory.layout((8, 4), x.dtype, (0, 1), pad=2**29))


def test_doubtful_types_are_refused():
    dense, x = numbers((6, 8)), numbers((8,))
    assert "float32 times float64" in refusal(stored(dense), x.astype("f8"))
    assert "into float64" in refusal(stored(dense), x, out=np.empty(6))
    assert "computed in float64" in refusal(stored(dense), x, compute=np.dtype("f8"))
    assert "int32 times" in refusal(stored(dense.astype("i4")), x.astype("i4"))
    for format in ("csc", "coo"):
        assert "only as CSR" in refusal(stored(dense.astype("f2"), format), x.astype("f2"))


def test_versions_with_known_faults_are_refused(library):
    dense, x = numbers((6, 8)), numbers((8, 3))
    library.version = (12, 6, 2)
    assert "12.6.3 or newer, not 12.6.2" in refusal(stored(dense, "bsr(2, 2)"), x)
    assert "12.7.2" in refusal(stored(dense), x, deterministic=True)
    assert "12.7.3" in refusal(stored(dense.astype("f2")), x.astype("f2"))
    library.version = (12, 3, 0)
    assert "12.5.1" in refusal(stored(dense), x)


def test_a_missing_library_is_a_reason(library, monkeypatch):
    operands = stored(numbers((6, 8))), numbers((8,))
    library.version = ()
    assert "could not be loaded" in refusal(*operands)
    monkeypatch.setitem(sys.modules, "nvmath.bindings.cusparse", None)
    assert "pip install nvmath-python" in refusal(*operands)


def bound(preprocess=True, factors=()):
    """A matrix, its storage, and a function that checks one product on a stream."""
    dense = numbers((6, 8))
    sparse = stored(dense)
    run = match(problem_of(sparse, numbers((8,)), factors=factors), False).bind(preprocess)

    def multiply(stream, *alpha, offset=0):
        x, out = numbers((9,), seed=stream)[offset:][:8], np.empty(6, "f4")
        run(stream, x.ctypes.data, out.ctypes.data, *alpha)
        np.testing.assert_array_equal(out, np.prod(alpha) * (dense @ x))

    return dense, sparse, multiply


def test_values_are_read_live():
    dense, sparse, multiply = bound()
    multiply(0)
    dense *= 2
    sparse.val[...] *= 2
    multiply(0)


@pytest.mark.parametrize("preprocess", [False, True])
def test_each_stream_is_prepared_once(library, cuda, preprocess):
    *_, multiply = bound(preprocess)
    for stream in (0, 7, 0, 7):
        multiply(stream)
    assert cuda.allocations == [0, 7]
    prepared = [stream for step, stream, _ in library.calls if step == "preprocess"]
    assert prepared == [0, 7] * preprocess


def test_preprocessing_is_not_captured(library, cuda):
    *_, multiply = bound()
    cuda.capturing.add(7)
    multiply(7)
    multiply(7)
    assert library.driver.mode.name.endswith("GLOBAL")
    cuda.capturing.clear()
    multiply(7)
    assert [step for step, *_ in library.calls] == ["multiply"] * 2 + ["preprocess", "multiply"]
    assert cuda.allocations == [7, 7]


def test_threads_and_streams(library):
    *_, multiply = bound(factors=["alpha"])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: multiply(10 + n % 3, np.float32(n)), range(120)))
    assert len(library.streams) == 1


def test_each_thread_has_its_own_default_stream(cuda):
    *_, multiply = bound()
    multiply(2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(multiply, 2).result()
    assert cuda.allocations == [2, 2]


def test_a_misaligned_address_never_reaches_the_library(library):
    *_, multiply = bound()
    with pytest.raises(ValueError, match="x aligned to 16 bytes"):
        multiply(0, offset=1)
    assert not library.calls


def test_arrays_and_descriptors_live_as_long_as_the_call(library):
    _, sparse, multiply = bound()
    values = weakref.ref(sparse.val)
    del sparse
    gc.collect()
    multiply(0)
    assert values() is not None and len(library.descriptors) == 3
    del multiply
    gc.collect()
    assert values() is None and not library.descriptors
