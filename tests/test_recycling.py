"""Large results reuse the memory of freed ones, and of no others."""

import os

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import ust
from ust.planner import recycling

COUNT = recycling.LEAST // 8 + 5
FLOAT64 = np.dtype(float)


@pytest.fixture
def matrix(fresh_programs):
    return sp.diags_array(np.arange(1.0, COUNT + 1), format="csr")


@pytest.mark.parametrize(
    "keep",
    [
        lambda result: result[5:][::2],
        memoryview,
        torch.from_numpy,
        torch.from_dlpack,
        lambda result: sp.dia_array((result[None], [0]), shape=(COUNT, COUNT)).data[0],
    ],
    ids=["slice", "buffer", "torch", "dlpack", "scipy"],
)
def test_memory_is_reused_only_once_nobody_holds_it(matrix, keep):
    tensor, x = ust.asarray(matrix), np.ones(COUNT)
    result = tensor @ x
    address, kept = result.ctypes.data, keep(result)
    expected = np.array(np.asarray(kept))
    del result
    other = tensor @ -x
    np.testing.assert_array_equal(np.asarray(kept), expected)
    del kept
    again = tensor @ (2 * x)
    assert again.ctypes.data == address != other.ctypes.data
    np.testing.assert_array_equal(again, 2 * matrix.data)


def test_results_are_right_in_memory_that_held_others(matrix):
    tensor, above = ust.asarray(matrix), sp.eye_array(COUNT, k=1, format="csr")
    for _ in range(2):
        for dirty in [recycling.empty(COUNT * n, FLOAT64) for n in (1, 1, 2, 2)]:
            dirty.fill(np.nan)
        assert ((tensor + above).to_scipy() != matrix + above).nnz == 0
        assert (tensor.convert("bsr(2, 1)").to_scipy().tocsr() != matrix).nnz == 0
        np.testing.assert_array_equal(ust.sum(above, 0), above.sum(0))


def test_scipy_shares_a_recycled_result(matrix):
    result = ust.asarray(matrix).convert("csc")
    assert np.shares_memory(result.to_scipy().data, result.val)


def test_idle_memory_is_bounded_and_cleared(fresh_programs):
    for n in range(1, 40):
        recycling.empty(n * 2**21, FLOAT64)
        assert sum(map(len, recycling._idle)) <= 2**30
    assert recycling._idle
    ust.set_num_threads(ust.get_num_threads())
    assert not recycling._idle


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_child_process_writes_to_memory_of_its_own():
    array = recycling.empty(COUNT, FLOAT64)
    array.fill(1)
    if not (child := os.fork()):
        array.fill(2)
        os._exit(0)
    os.waitpid(child, 0)
    assert array.sum() == COUNT
