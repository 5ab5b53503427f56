"""Tensors that share a pattern, and values that are someone else's."""

import gc
import pickle
import weakref
from importlib import import_module

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_same, random_values

import ust
from ust.gradients import wanted

DENSE = random_values(np.random.default_rng(1), (6, 8), "float64", density=0.5)
X = random_values(np.random.default_rng(2), (8,), "float64")
FORMATS = ["csr", "csc", "coo", "bsr(4, 3)", "dia", "ell", "delta(2)", "bitmap", "dense"]


def flat_values(tensor):
    return np.concatenate([part.val.reshape(-1) for part in tensor.parts])


@pytest.mark.parametrize("format", [*FORMATS, "dia + csr"])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_values_are_read_live(format, wrap):
    tensor = ust.asarray(DENSE, format)
    values = 2 * flat_values(tensor)
    other = tensor.with_values(wrap(values))
    assert other.format == tensor.format
    for factor in (2, 6):
        assert_same(other @ X, factor * DENSE @ X)
        assert_same(X @ other.T, factor * DENSE @ X)
        assert_same(pickle.loads(pickle.dumps(other)).to_numpy(), factor * DENSE)
        values *= 3
    assert_same(tensor.to_numpy(), DENSE)


@pytest.mark.parametrize("format", ["csr", "bsr(2, 2)", "dia + csr"])
def test_a_parameter_is_followed_when_its_memory_moves(format):
    tensor = ust.asarray(DENSE, format)
    values = torch.nn.Parameter(torch.tensor(flat_values(tensor)))
    other = tensor.with_values(values)
    with torch.no_grad():
        assert_same(other @ X, DENSE @ X)
        values.share_memory_().mul_(2)
        assert_same(other @ X, 2 * DENSE @ X)
        values.data = 2 * values.data
        assert_same(other @ X, 4 * DENSE @ X)
        values.data = values.data[1:]
        with pytest.raises(ValueError, match="must have shape"):
            other @ X


def test_a_tuned_tensor_takes_values_in_the_order_of_its_original():
    matrix = sp.csr_array(DENSE)
    tuned = ust.tune(matrix, X, formats=["csc"], transpose=True, budget=0)
    values = 2 * matrix.data
    other = tuned.with_values(values)
    for factor in (2, 6):
        assert_same(other @ X, factor * DENSE @ X)
        assert_same(other.T @ X[:6], factor * DENSE.T @ X[:6])
        assert_same(other.to_numpy(), factor * DENSE)
        values *= 3
    assert_same(tuned @ X, DENSE @ X)
    with pytest.raises(ValueError, match="with_values"):
        other.set_values(values)


@pytest.mark.parametrize("change", ["sort_indices", "sum_duplicates", "eliminate_zeros"])
@pytest.mark.parametrize("columns", [[3, 0, 3, 2, 1, 0], [0, 2, 3, 1, 2, 0]])
def test_the_pattern_outlives_changes_to_its_source(change, columns):
    matrix = sp.csr_array(([1.0, 0, 2, 4, 8, 3], columns, [0, 3, 5, 5, 6]), shape=(4, 4))
    tensor, values = ust.asarray(matrix), np.arange(1.0, 7)
    expected = sp.csr_array((values, columns, matrix.indptr), shape=(4, 4)).toarray()
    other = tensor.with_values(values)
    assert np.shares_memory(other.crd(1), matrix.indices)
    getattr(matrix, change)()
    getattr(other.to_scipy(), change)()
    assert_same(other.to_numpy(), expected)
    assert other.crd(1).tolist() == columns
    assert_same(tensor.with_values(matrix.data).to_numpy(), matrix.toarray())


def test_patterns_are_shared_through_transposes():
    tensor = ust.asarray(sp.csr_array(DENSE))
    view, flipped = tensor._current(), tensor.T._current()
    assert view.shares_pattern(tensor.T.T._current()) and not view.shares_pattern(flipped)
    assert view.known_pattern() is None
    other = tensor.with_values(tensor.val.astype("f4"))
    assert other.T._current().pattern is flipped.pattern
    assert other.T.T._current().pattern is view.pattern
    assert view.shares_pattern(other._current())
    assert not view.shares_pattern(tensor.convert("csr")._current())


def test_old_values_are_not_kept():
    gc.disable()
    try:
        tensor = ust.asarray(DENSE, "csr")
        other, old = tensor.with_values(2 * tensor.val), weakref.ref(tensor._current().storage.val)
        pattern = weakref.ref(other.T._current().pattern)
        del tensor
        assert old() is None
        del other
        assert pattern() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("format", ["csr", "dia + csr"])
def test_values_on_a_gpu(gpu, format):
    cupy = import_module("cupy")
    tensor = ust.asarray(DENSE, format).to("cuda")
    values = 2 * tensor.values()
    other = tensor.with_values(values)
    values *= 2
    assert_same(other @ cupy.asarray(X), 4 * DENSE @ X)
    assert_same(other.T.to_numpy(), 4 * DENSE.T)
    with pytest.raises(ValueError, match="one device"):
        tensor.with_values(np.ones(tensor.nse))


def test_bad_values():
    tensor = ust.asarray(DENSE, "csr")
    with pytest.raises(ValueError, match=rf"must have shape \({tensor.nse},\), not \(3,\)"):
        tensor.with_values([1, 2, 3])
    with pytest.raises(TypeError, match="dense array"):
        tensor.with_values(sp.csr_array(DENSE))
    with pytest.raises(TypeError, match="not supported"):
        tensor.with_values(np.full(tensor.nse, "a"))


def test_whether_a_gradient_is_wanted():
    values = torch.ones(2)
    tensor = ust.asarray(np.eye(2), "csr").with_values(values)
    assert not wanted(tensor, values, X, 2.0, None)
    values.requires_grad_()
    assert wanted(X, tensor) and wanted(tensor.T) and wanted(values)
    with torch.no_grad():
        assert not wanted(tensor, values)
