"""Bad input gives an error that says what is wrong, or else the right answer."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_same

import ust

DENSE = np.array([[1.0, 0, 2], [0, 3, 0], [4, 0, 5]])
CSR = {"pos": {1: [0, 2, 3, 5]}, "crd": {1: [0, 2, 1, 0, 2]}, "val": [1.0, 2, 3, 4, 5]}


@pytest.fixture
def tensor():
    return ust.from_levels("csr", (3, 3), **CSR)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"pos": {1: [0, 3, 2, 5]}}, "must not decrease"),
        ({"pos": {1: np.uint8([0, 3, 2, 5])}}, "must not decrease"),
        ({"pos": {1: [1, 2, 3, 5]}}, "start at 0"),
        ({"pos": {1: [0, 2, 5]}}, "3 parents need 4"),
        ({"pos": {1: [0, 2, 3, 6]}}, "crd has 5 elements"),
        ({"pos": {1: np.uint64([0, 2, 3, 2**64 - 1])}}, "crd has 5 elements"),
        ({"pos": {1: [[0, 2, 3, 5]]}}, "must have shape"),
        ({"pos": {}}, "takes pos and crd"),
        ({"pos": {0: [0, 3], 1: [0, 2, 3, 5]}}, "takes no arrays"),
        ({"pos": {2: [0]}}, "has 2 levels"),
        ({"pos": [0, 2, 3, 5]}, "number of each level"),
        ({"crd": {1: [0, 3, 1, 0, 2]}}, "coordinate 3 is out of range"),
        ({"crd": {1: [0, -1, 1, 0, 2]}}, "coordinate -1 is out of range"),
        ({"crd": {1: [0.0, 2, 1, 0, 2]}}, "must hold integers"),
        ({"val": [1.0, 2]}, "need 5 values"),
        ({"val": np.ones((5, 2))}, "need 5 values"),
        ({"val": list("abcde")}, "not supported"),
    ],
)
def test_malformed_levels(fault, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ust.from_levels("csr", (3, 3), **CSR | fault)


@pytest.mark.parametrize(
    ("coords", "values", "shape", "message"),
    [
        ([[0], [2]], [1.0], (2, 2), "out of range"),
        ([[0]], [1.0], (2, 2), "a row for each dimension"),
        ([[0, 1], [0]], [1.0, 2], (2, 2), "equally long"),
        ([[0], [0]], [1.0, 2], (2, 2), "equally long"),
        ([[0], [0]], [1.0], (2, -2), "every extent"),
        ([[0], [0]], [1.0], (2, 2**60), "every extent"),
    ],
)
def test_malformed_coordinates(coords, values, shape, message):
    with pytest.raises(ValueError, match=message):
        ust.from_coords(coords, values, shape)


def test_malformed_foreign_arrays():
    matrix = sp.csr_array(DENSE)
    view = ust.asarray(matrix)
    view @ DENSE
    matrix.indices = matrix.indices + 1
    with pytest.raises(ValueError, match="out of range"):
        view @ DENSE
    with pytest.raises(ValueError, match="out of range"):
        ust.asarray(torch.sparse_coo_tensor([[0], [9]], [1.0], (2, 2), check_invariants=False))


def test_index_arrays_are_read_only(tensor):
    with pytest.raises(ValueError, match="read-only"):
        tensor.crd(1)[0] = 99
    with pytest.raises(ValueError, match="has no pos"):
        tensor.pos(0)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones(4), "3 columns, but the right has 4 rows"),
        (np.ones((1, 3)), "3 columns, but the right has 1 rows"),
        (2.0, "no dimensions"),
        (np.ones(3, object), "not supported"),
        (np.ones(3, np.longdouble), "not supported"),
        (np.ma.ones(3), "mask"),
        (torch.ones(3, device="meta"), "meta"),
        (torch.ones(3).to(torch.float8_e5m2), "not supported"),
    ],
)
def test_bad_operands(tensor, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tensor @ x


def test_mismatched_shapes(tensor):
    with pytest.raises(ValueError, match="do not broadcast"):
        ust.asarray(np.ones((2, 3, 3)), "coo") @ np.ones((3, 3, 3))
    with pytest.raises(ValueError, match="do not broadcast"):
        tensor + sp.csr_array((3, 4))
    with pytest.raises(ust.FormatError, match="has 2 dimensions"):
        tensor.convert("(i) -> (i: dense)")


@pytest.mark.parametrize("format", ["csr", "dense"])
@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.ones((3, 4)), "out has shape"),
        (np.ones(3), "out has shape"),
        (np.ones((3, 3), int), "cannot hold"),
        (np.broadcast_to(1.0, (3, 3)), "read-only"),
        (np.lib.stride_tricks.as_strided(np.ones(5), (3, 3), (8, 8)), "overlap itself"),
        (torch.ones(3).expand(3, 3), "overlap itself"),
        (DENSE.tolist(), "must be a dense"),
        (np.ma.ones((3, 3)), "mask"),
        (sp.csr_array(DENSE), "must be a dense"),
        (torch.ones(3, 3).to_sparse(), "must be dense"),
        (torch.ones(3, 3, requires_grad=True), "gradient"),
    ],
)
def test_bad_outputs(format, out, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ust.matmul(ust.asarray(DENSE, format), DENSE, out)


@pytest.mark.parametrize("format", ["csr", "csc", "dia", "dense"])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_an_output_that_overlaps_an_input(format, wrap):
    tensor, room = ust.asarray(DENSE, format), np.arange(12.0).reshape(4, 3)
    for out in (room[:3], room[1:], room[:3].T):
        expected = DENSE @ room[:3] + 2 * out
        ust.matmul(tensor, wrap(room[:3]), wrap(out), beta=2)
        assert_same(out, expected)


def test_an_output_that_overlaps_the_values(tensor):
    assert ust.matmul(tensor, np.ones(3), tensor.val[:3]).tolist() == [3, 3, 9]


def test_bad_factors(tensor):
    with pytest.raises(ValueError, match="beta scales `out`"):
        ust.matmul(tensor, DENSE, beta=1)
    with pytest.raises(TypeError, match="alpha must be a number"):
        ust.matmul(tensor, DENSE, alpha=np.ones(3))
    with pytest.raises(TypeError, match="cannot hold"):
        ust.matmul(tensor, DENSE, np.ones((3, 3)), alpha=1j)


def test_huge_dense_results_are_refused():
    huge = ust.from_coords([[0], [0]], [1.0], (2**40, 2))
    for attempt in (huge.to_numpy, lambda: huge.convert("csr"), lambda: huge @ np.ones((2, 2))):
        with pytest.raises(MemoryError, match=r"GiB.*; \w+"):
            attempt()
    assert huge.to_scipy().nnz == huge.to_torch()._nnz() == 1


def test_autograd_notices_a_write_to_out(tensor):
    out = torch.ones(3, dtype=torch.float64)
    loss = (torch.ones(3, requires_grad=True) * out).sum()
    ust.matmul(tensor, np.ones(3), out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
