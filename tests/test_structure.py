"""Indexing, reshaping and joining, against NumPy."""

from importlib import import_module

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_same, assert_stores, random_values, scrambled

import ust

RNG = np.random.default_rng(1)
MATRIX, CUBE = (random_values(RNG, shape, "float32", 0.6) for shape in ((6, 8), (4, 5, 3)))
at = np.s_

MATRIX_KEYS = [
    *(at[2], at[-1, ::2], at[:, 3], at[1:4], at[4:1], at[:, 2:7], at[1:5, 3:], at[...], at[::2]),
    *(at[::-1, 6:0:-2], at[:, :: 10**30], at[None, 1:3], at[2, None, 3], at[np.int8(1), :]),
    *(at[[3, 0, 3, -1]], at[:, [1, 4, 5]], at[:, [5, 0, 2]], at[:, [2, 2, 0]], at[[]], at[:, []]),
    *(at[[0, 5, 2], [1, 1, -2]], at[[1, 2], 3], at[1:, [7, 2]], np.ix_([4, 1], [0, 7, 3])),
    *(at[[[0, 1], [2, 3]]], at[[[0, 1], [2, 3]], [4, 5]], at[MATRIX[:, 0] > 0], at[MATRIX > 0]),
]
CUBE_KEYS = [
    *(at[1], at[:, 2], at[..., 0], at[1:3, ::-1, 1], at[2, 3], at[:, [4, 0]], at[0, :, [2, 1]]),
    *(at[[0, 3], :, [2, 1]], at[:, [0, 3], [2, 1]], at[CUBE[..., 0] > 0], at[:, [1, 2], None, 0]),
    at[[[0], [3]], :, [2, 1, 0]],
]


def check(result, expected):
    if isinstance(result, ust.Tensor):
        assert_stores(result, expected)
    else:
        assert_same(result if hasattr(result, "get") else np.asarray(result), expected)


def tensor_in(format, dense):
    return scrambled(RNG, dense) if format == "scrambled" else ust.asarray(dense, format)


@pytest.mark.parametrize("format", ["csr", "csc", "scrambled", "bsr(2, 3)"])
def test_indexing_a_matrix(format):
    tensor = tensor_in(format, MATRIX)
    for key in MATRIX_KEYS:
        check(tensor[key], MATRIX[key])


@pytest.mark.parametrize("format", ["csr", "csf", "dense"])
def test_indexing_three_axes(format):
    tensor = tensor_in(format, CUBE)
    for key in CUBE_KEYS:
        check(tensor[key], CUBE[key])


def test_indexing_on_a_gpu(gpu):
    tensor, cupy = ust.asarray(MATRIX, "csr").to("cuda"), import_module("cupy")
    for key in (at[2, 3], at[1:4], at[:, 2:7], at[[3, 0, 3]], at[:, [1, 4]], at[[0, 5], [1, 1]]):
        check(tensor[key], MATRIX[key])
    check(tensor[cupy.asarray([2, 1])], MATRIX[[2, 1]])
    check(ust.concatenate([tensor, tensor], 1), np.hstack([MATRIX, MATRIX]))
    check(cupy.asarray(MATRIX) * tensor, MATRIX**2)


@pytest.mark.parametrize(
    "format", ["csr", "dcsc", "coo", "scrambled", "dia", "bsr(4, 3)", "delta(2)", "dia + csr"]
)
def test_each_element(format):
    tensor = tensor_in(format, MATRIX)
    found = [tensor[point] for point in np.ndindex(MATRIX.shape)]
    assert_same(np.reshape(found, MATRIX.shape), MATRIX)


def test_other_kinds_of_index():
    tensor = ust.asarray(MATRIX, "csr")
    check(tensor[tensor > 0], MATRIX[MATRIX > 0])
    check(tensor[torch.tensor([2, 0])], MATRIX[[2, 0]])
    assert [row.shape for row in tensor] == [(8,)] * 6


def test_a_slice_is_a_copy():
    tensor = ust.asarray(sp.csr_array(MATRIX))
    for part in (tensor[:], tensor[1:4], tensor[2], tensor.copy(), tensor.astype("float32")):
        part.val[...] = 9
    assert_stores(tensor, MATRIX)


def test_huge_axes_cost_nothing():
    far = 2**31 + 5
    tensor = ust.from_coords([[3, far], [far, 1]], [1.0, 2.0], (2**40, 2**32))
    assert (tensor[3, far], tensor[far, 1], tensor[3, 1]) == (1, 2, 0)
    assert tensor[:9, far - 1 :][3, 1] == 1
    assert_same(tensor[np.ix_([far, 3], [1, far])].to_numpy(), np.diag([2.0, 1]))
    assert_same(tensor[:, :2].diagonal(1 - far), np.array([0, 2.0]))
    assert ust.concatenate([tensor, tensor], 1)[3, 2**32 + far] == 1
    assert tensor[:9].reshape(-1)[3 * 2**32 + far] == 1


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (at[6], "index 6 is out of bounds for axis 0"),
        (at[:, [0, -9]], "index -9 is out of bounds for axis 1"),
        (at[0, 0, 0], "too many"),
        (at[1.5], "an index is"),
        (at[np.ones(5, bool)], "does not fit"),
        (at[[0, 1], [0, 1, 2]], "do not broadcast"),
    ],
)
def test_bad_indices(key, message):
    with pytest.raises(IndexError, match=message):
        ust.asarray(MATRIX, "csr")[key]


@pytest.mark.parametrize("format", ["csr", "csc", "scrambled", "dia"])
def test_rearranging(format):
    tensor = tensor_in(format, MATRIX)
    for shape in (-1, (4, 12), (2, -1, 3)):
        check(tensor.reshape(shape), MATRIX.reshape(shape))
    check(np.reshape(tensor, (16, 3), order="F"), MATRIX.reshape(16, 3, order="F"))
    for k in (0, 3, -2, 9):
        check(tensor.diagonal(k), MATRIX.diagonal(k))
        check(tensor.T.diagonal(k), MATRIX.T.diagonal(k))
        check(ust.tril(tensor, k), np.tril(MATRIX, k))
        check(tensor.triu(k), np.triu(MATRIX, k))
    assert tensor.trace() == MATRIX.trace()
    np.testing.assert_array_equal(tensor.nonzero(), MATRIX.nonzero())
    with pytest.raises(ValueError, match="cannot take the shape"):
        tensor.reshape(5, -1)


def test_diagonals_of_three_axes():
    check(np.diagonal(ust.asarray(CUBE, "csf"), -1, 2, 1), CUBE.diagonal(-1, 2, 1))


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "scrambled", "bsr(2, 2)"])
@pytest.mark.parametrize("axis", [0, -1, None])
def test_concatenate(format, axis):
    parts = [MATRIX, MATRIX[:0] if axis == 0 else MATRIX[:, :0], 2 * MATRIX.astype("f8"), -MATRIX]
    tensors = [
        tensor_in(format, parts[0]),
        sp.coo_array(parts[1]),
        sp.csr_array(parts[2]),
        parts[3],
    ]
    check(np.concatenate(tensors, axis), np.concatenate(parts, axis))


@pytest.mark.parametrize("dtype", ["float64", "int32", "complex64", "float16", "bfloat16", "bool"])
@pytest.mark.parametrize("format", ["csr", "csc"])
def test_whole_segments_stay_within_their_arrays(format, dtype, guarded, eager_threads):
    dense, lines = random_values(RNG, (37, 41), dtype, 0.7), RNG.integers(-37, 37, 50)
    tensor, axis = ust.asarray(dense, format), int(format == "csc")
    check(tensor[(slice(None),) * axis + (lines,)], dense.take(lines, axis))
    check(ust.concatenate([tensor] * 3, 1 - axis), np.concatenate([dense] * 3, 1 - axis))


def test_a_selection_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError, match="GiB"):
        ust.asarray(np.ones((1, 10**6)), "csr")[np.zeros(10**5, int)]


def test_dense_arrays_join_into_a_dense_one():
    assert_same(ust.concatenate([MATRIX, MATRIX], 1), np.hstack([MATRIX, MATRIX]))


def test_shapes_that_do_not_join():
    with pytest.raises(ValueError, match="differ beside axis 0"):
        ust.concatenate([sp.csr_array(MATRIX), sp.csr_array(MATRIX.T)])


def test_stored_zeros_count_until_they_are_eliminated():
    matrix = sp.csr_array(([1.0, 0, np.nan], [0, 1, 2], [0, 2, 3]), shape=(2, 3))
    tensor = ust.asarray(matrix)
    assert (tensor.nnz, tensor.count_nonzero(), tensor.eliminate_zeros().nnz) == (3, 2, 2)
    assert (ust.triu(tensor, 1).nnz, tensor.convert("ell").nnz, matrix.nnz) == (2, 3, 3)
