"""Tensors on a GPU: views, exports, conversions and sums."""

import copy
import pickle
from importlib import import_module

import numpy as np
import pytest
import scipy.sparse
from gpu_support import COLUMNS, LAYOUTS, MATRIX, VECTOR, on_gpu
from support import assert_same, assert_stores, random_values, scrambled

import ust
from ust.planner.conversions.gpu_jobs import GpuJob


@pytest.fixture
def sparse(gpu):
    return import_module("cupyx.scipy.sparse")


def cupy_matrix(sparse, layout, dense=MATRIX):
    return getattr(sparse, f"{layout}_matrix")(scipy.sparse.coo_matrix(dense).asformat(layout))


def test_dense_arrays_are_shared(cupy):
    array = cupy.asarray(MATRIX)[::2, ::-1]
    tensor = ust.asarray(array, copy=False)
    assert tensor.to_cupy().data.ptr == array.data.ptr
    array[0, 0] = 9
    assert_same(tensor.to_numpy(), array.get())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_matrices_are_shared_and_never_stale(cupy, sparse, layout):
    matrix, x = cupy_matrix(sparse, layout), cupy.asarray(VECTOR)
    tensor = ust.asarray(matrix, copy=False)
    assert tensor.device == "cuda:0"
    exported = tensor.to_cupy()
    assert (exported.format, exported.data.data.ptr) == (layout, matrix.data.data.ptr)
    assert_same(ust.matmul(matrix, x), MATRIX @ VECTOR)
    assert_same(tensor @ x, MATRIX @ VECTOR)
    matrix.data *= 2
    assert_same(tensor @ x, 2 * MATRIX @ VECTOR)
    matrix.data = 2 * matrix.data
    assert_same(tensor @ x, 4 * MATRIX @ VECTOR)
    assert_same(x @ tensor.T, 4 * MATRIX @ VECTOR)


def test_a_sparse_vector_of_cupy_is_a_row(gpu, cupy, sparse):
    if gpu is None:
        vector = sparse.coo_array(cupy.asarray(MATRIX[0]))
    else:
        vector = sparse.coo_array(cupy.asarray(MATRIX[:1]))
        vector.shape, vector.ndim = (36,), 1
    assert_same(ust.matmul(vector, cupy.asarray(COLUMNS)), MATRIX[0] @ COLUMNS)


def test_a_view_follows_sorting_and_compaction(cupy, sparse):
    arrays = np.float32([1, 0, 2, 4]), np.int32([2, 1, 0, 0]), np.int32([0, 4])
    matrix = sparse.csr_matrix(tuple(map(cupy.asarray, arrays)), shape=(1, 3))
    tensor, x = ust.asarray(matrix), cupy.asarray(np.float32([1, 10, 100]))
    for change in (matrix.sort_indices, matrix.sum_duplicates, matrix.eliminate_zeros):
        change()
        assert (tensor @ x).tolist() == [106]
    assert tensor.nse == 2


def test_an_export_shares_all_or_nothing(cupy):
    i, j = ust.dimensions("i j")
    format = ust.TensorFormat([i, j], [(i, ust.Dense()), (j, ust.Compressed(crd_bits=8))])
    narrow = on_gpu(format=format)
    for tensor in (narrow, on_gpu(format="bsr(2, 2)"), ust.asarray(MATRIX, "csr")):
        exported = tensor.to_cupy()
        assert_same(exported.toarray(), MATRIX)
        exported.data[...] = 0
        assert_same(tensor.to_numpy(), MATRIX)
    with pytest.raises(TypeError, match="CuPy's sparse arrays"):
        on_gpu(MATRIX.astype(int)).to_cupy()


def test_moving(gpu):
    host = ust.asarray(MATRIX, "bsr(2, 3)")
    moved = host.to("cuda")
    assert (moved.device, moved.format, moved.nbytes) == ("cuda:0", host.format, host.nbytes)
    assert moved.to("cuda:0") is moved
    assert_stores(moved, MATRIX)
    assert_same(moved.to_scipy().toarray(), MATRIX)
    with pytest.raises(ValueError, match="a device is"):
        host.to("gpu")


def test_from_coords_and_levels(cupy):
    coords, values = cupy.asarray([[1, 0, 1], [2, 1, 2]]), cupy.asarray([1.0, 2.0, 4.0])
    built = ust.from_coords(coords, values, (2, 3), "csr")
    assert built.device == "cuda:0"
    assert_stores(built, np.array([[0, 2, 0], [0, 0, 5.0]]))
    shared = ust.from_levels("csr", (2, 3), {1: built.pos(1)}, {1: built.crd(1)}, built.val)
    assert shared.val.data.ptr == built.val.data.ptr
    with pytest.raises(ValueError, match="out of range"):
        ust.from_coords(coords, values, (2, 2))
    with pytest.raises(ValueError, match="must not decrease"):
        ust.from_levels("csr", (2, 3), {1: cupy.asarray([0, 3, 2])}, {1: coords[1]}, values)
    with pytest.raises(ValueError, match="one device"):
        ust.from_coords(coords.get(), values, (2, 3))


def test_pickle_copy_and_repr(gpu):
    tensor = on_gpu()
    assert repr(tensor) == repr(tensor.to("cpu")).replace("on cpu", "on cuda:0")
    restored, copied = pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)
    tensor.val[...] = 0
    assert copied.device == "cuda:0"
    assert_stores(restored, MATRIX)
    assert_stores(copied, MATRIX)


def assert_equal_arrays(tensor, host):
    assert (tensor.device, tensor.format) == ("cuda:0", host.format)
    for ours, theirs in zip(tensor._current().storage.arrays, host._current().storage.arrays):
        assert_same(ours, theirs)


@pytest.fixture(scope="module")
def large():
    """Many tasks' worth, with empty rows that span whole chunks of parents."""
    dense = random_values(np.random.default_rng(1), (1500, 700), "float32", 0.02)
    dense[200:900], dense[1400:], dense[:, 100:400] = 0, 0, 0
    return dense


@pytest.mark.parametrize("source", ["dense", "csr", "coo", "bsr(2, 2)", "scrambled"])
@pytest.mark.parametrize("target", ["csr", "csc", "dcsr", "crow", "bsr(2, 2)", "dense"])
def test_conversion(gpu, large, source, target):
    rng = np.random.default_rng(0)
    host = scrambled(rng, large) if source == "scrambled" else ust.asarray(large, source)
    converted = host.to("cuda").convert(target)
    assert_equal_arrays(converted, host.convert(target))
    assert_same(converted.to_numpy(), large)


def test_finishing_stays_inside_a_level_shorter_than_the_rest(record, interpreted):
    tensor = ust.from_coords([[0], [599], [1]], [1.0], (1, 600, 2)).to("cuda")
    converted = tensor.convert("(i, j, k) -> (i: compressed, j: dense, k: compressed)")
    assert converted.pos(2).tolist() == [0] * 600 + [1]


def test_conversion_spreads_its_work_and_seldom_waits(record, large):
    tensor = on_gpu(large)
    waits = record.waits
    tensor.convert("csc")
    assert record.waits - waits <= 3
    assert max(launch.grid[0] for launch in record.launches) > 1
    assert [launch.name for launch in record.launches[-3:]] == ["finish0"] * 3


@pytest.mark.parametrize("target", ["diai", "diaj"])
def test_long_diagonals_are_filled_by_many_threads(gpu, monkeypatch, target):
    values = np.random.default_rng(0).random((3, 2000))
    host = ust.asarray(scipy.sparse.dia_array((values, [-7, 0, 1]), (2000, 2000)).tocsr())
    lengths, tabulate = [], GpuJob._tabulate

    def measured(job, names, start, cuts, stop):
        lengths.extend(np.diff([start, *cuts.tolist(), stop]))
        tabulate(job, names, start, cuts, stop)

    monkeypatch.setattr(GpuJob, "_tabulate", measured)
    assert_equal_arrays(host.to("cuda").convert(target), host.convert(target))
    assert max(lengths) < 100


@pytest.mark.parametrize("format", ["csr", "coo", "dcsr"])
def test_sums(gpu, large, format):
    left, right = ust.asarray(large, format), ust.asarray(large[::-1], "csc")
    difference = left.to("cuda") - right.to("cuda")
    assert_equal_arrays(difference, left - right)
    assert_same(difference.to_numpy(), large - large[::-1])


def test_batch_levels(cupy):
    format = "(b, i, j) -> (b: batch, i: dense, j: compressed)"
    dense = np.stack([MATRIX, MATRIX[::-1]])
    tensor = ust.asarray(cupy.asarray(dense), format)
    assert_equal_arrays(tensor, ust.asarray(dense, format))
    assert_same(tensor @ cupy.asarray(COLUMNS), dense @ COLUMNS)
    assert_same(tensor.mT @ cupy.asarray(VECTOR[:24]), dense.mT @ VECTOR[:24])
    assert_stores(tensor.convert("coo"), dense)


@pytest.mark.parametrize("extent", [2**31 + 6, 2**56])
def test_wide_coordinates_survive_conversion(cupy, extent):
    coords = cupy.asarray([[extent - 1, 0], [1, extent - 1]])
    tensor = ust.from_coords(coords, cupy.asarray([1.0, 2.0]), (extent, extent), "dcsc")
    assert (tensor.crd(0).tolist(), tensor.crd(1).tolist()) == ([1, extent - 1], [extent - 1, 0])
