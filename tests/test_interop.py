"""Views of SciPy's, NumPy's and torch's arrays, and exports back to them."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_same, random_values

import ust

DENSE = random_values(np.random.default_rng(1), (6, 8), "float64", density=0.5)
SHARED = ["csr", "csc", "coo", "bsr", "dia"]
FORMATS = ["csr", "csc", "coo", "bsr(2, 2)", "bsc(3, 2)", "bsr(4, 3)", "dia", "diai", "dcsr"]
FORMATS += [
    "crow",
    "(i, j) -> (j: dense, i: dense)",
    "(i, j) -> (i / 4: dense, j: dense, i % 4: dense)",
    "(i, j) -> (i: dense, j: compressed(crd=8))",
    "(i, j) -> (i: compressed(nonunique, crd=64), j: singleton(crd=32))",
    "(i, j) -> (i / 2: dense, j / 4: compressed, j % 4: dense, i % 2: dense)",
]
LAYOUTS = ["coo", "csr", "csc", "bsr", "bsc"]


def assert_means(tensor, dense):
    """Conversion and products on both sides all see `dense`."""
    assert_same(tensor.to_numpy(), dense)
    x = random_values(np.random.default_rng(0), (dense.shape[-1], 3), dense.dtype)
    assert_same(tensor @ x, (dense @ x).astype(dense.dtype))
    if dense.ndim > 1:
        assert_same(x[:, 0] @ tensor.mT, (dense @ x[:, 0]).astype(dense.dtype))


def scipy_arrays(matrix):
    names = [name for name in ("data", "indices", "indptr", "offsets") if hasattr(matrix, name)]
    return [*(getattr(matrix, name) for name in names), *getattr(matrix, "coords", ())]


def torch_arrays(tensor):
    if tensor.layout == torch.strided:
        parts = [tensor]
    elif tensor.layout == torch.sparse_coo:
        parts = [tensor._values(), tensor._indices()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    else:
        parts = [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return [part.numpy() for part in parts]


def sharing(tensor, arrays):
    levels = enumerate(tensor.format.levels)
    own = [tensor.val, *(getattr(tensor, name)(k) for k, level in levels for name in level.arrays)]
    return {any(np.shares_memory(array, each) for each in own) for array in arrays}


def in_torch(dense, layout, dense_dim=None):
    return torch.tensor(dense).to_sparse(
        layout=getattr(torch, f"sparse_{layout}"),
        blocksize=(3, 2) if layout.startswith("b") else None,
        dense_dim=dense_dim,
    )


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("name", [*SHARED, "lil", "dok"])
def test_scipy(name, kind):
    matrix = getattr(sp, f"{name}_{kind}")(DENSE)
    tensor = ust.asarray(matrix)
    assert_means(tensor, DENSE)
    assert_same(ust.matmul(matrix, DENSE.T), DENSE @ DENSE.T)
    assert_same(matrix @ ust.asarray(DENSE.T), DENSE @ DENSE.T)
    back = tensor.to_scipy()
    assert_same(back.toarray(), DENSE)
    if name in SHARED:
        assert back.format == name
        assert sharing(tensor, scipy_arrays(matrix) + scipy_arrays(back)) == {True}


@pytest.mark.parametrize(
    ("name", "shape"),
    [("coo", (48,)), ("csr", (48,)), ("dok", (48,)), ("coo", (2, 3, 8)), ("coo", (2, 3, 2, 4))],
)
def test_scipy_with_other_than_two_axes(name, shape):
    dense = DENSE.reshape(shape)
    tensor = ust.asarray(sp.coo_array(dense).asformat(name))
    assert_means(tensor, dense)
    assert_same(tensor.to_scipy().toarray(), dense)


@pytest.mark.parametrize("name", [*SHARED, "lil", "dok"])
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (4, 4)])
def test_nothing_stored(name, shape):
    tensor = ust.asarray(sp.coo_array(shape).asformat(name))
    assert_means(tensor, np.zeros(shape))
    assert_same(tensor.to_scipy().toarray(), np.zeros(shape))
    assert_same(tensor.to_torch().to_dense().numpy(), np.zeros(shape))


@pytest.mark.parametrize("width", [0, 1, 5, 8, 11])
def test_odd_diagonals(width):
    offsets = [2, -40, 0, 7, -5, 8, -1, 1000]
    data, dense = np.full((len(offsets), width), np.nan), np.zeros((6, 8))
    for n, offset in enumerate(offsets):
        for column in range(max(offset, 0), min(width, 8, 6 + offset)):
            data[n, column] = dense[column - offset, column] = 1 + n + column
    tensor = ust.asarray(sp.dia_array((data, offsets), shape=(6, 8)))
    for each in (tensor, tensor.convert("dia"), pickle.loads(pickle.dumps(tensor))):
        assert_means(each, dense)
        assert_same(each.to_scipy().toarray(), dense)
    assert_means(tensor + tensor, 2 * dense)


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)
    moved[...] = array
    return moved


def field_of_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("other", "f4")])
    records["value"] = array
    return records["value"]


AWKWARD = {
    "fortran": np.asfortranarray,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "spaced": lambda array: np.repeat(array, 2, axis=0)[::2],
    "swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "unaligned": unaligned,
    "field": field_of_records,
}


@pytest.mark.parametrize("how", AWKWARD)
def test_awkward_numpy_arrays(how):
    awkward, matrix, expected = AWKWARD[how], sp.csr_array(DENSE), DENSE @ DENSE.T
    source = awkward(DENSE.copy())
    view = ust.asarray(source)
    assert_means(view.convert("csc"), DENSE)
    source *= 2
    # As in NumPy, what cannot be shared is copied.
    assert_means(view, DENSE if how in ("swapped", "unaligned", "field") else 2 * DENSE)
    tensor = ust.asarray(matrix)
    for x in (DENSE.T.copy(), awkward(DENSE.T.copy())):
        assert_same(tensor @ x, expected)
    out = awkward(np.ones((6, 6)))
    assert ust.matmul(tensor, DENSE.T, out, beta=2) is out
    np.testing.assert_array_equal(out, expected + 2)
    matrix.data, matrix.indices = awkward(matrix.data), awkward(matrix.indices)
    assert_means(tensor, DENSE)
    matrix.data *= 3
    assert_means(tensor, 3 * DENSE)
    assert_same(tensor.to_torch().to_dense().numpy(), 3 * DENSE)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_whatever_numpy_reads():
    tensor = ust.asarray(DENSE, "csr")
    for x in (np.broadcast_to(2.0, (8, 3)), [[2.0] * 3] * 8, np.matrix(np.full((8, 3), 2.0))):
        assert_same(tensor @ x, DENSE @ np.full((8, 3), 2.0))
    assert ust.asarray(2.5).to_numpy() == 2.5


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("batch", "tail"), [((), ()), ((2, 3), ()), ((), (2,)), ((2,), (3, 2))])
def test_torch(layout, batch, tail):
    scales = np.arange(1.0, 1 + np.prod(batch + tail)).reshape(*batch, 1, 1, *tail)
    dense = scales * DENSE.reshape(6, 8, *[1] * len(tail))
    source = in_torch(dense, layout, len(tail))
    tensor = ust.asarray(source)
    assert_means(tensor, dense)
    back, converted = tensor.to_torch(), ust.asarray(dense, tensor.format).to_torch()
    assert sharing(tensor, torch_arrays(source) + torch_arrays(back)) == {True}
    for each in (back, converted):
        assert each.layout == source.layout
        for ours, theirs in zip(torch_arrays(each), torch_arrays(source), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_uncoalesced_torch():
    source = torch.sparse_coo_tensor([[1, 0, 1], [2, 1, 2]], [1.0, 2, 4], (2, 3))
    source._coalesced_(True)
    tensor, dense = ust.asarray(source), np.float32([[0, 2, 0], [0, 0, 5]])
    assert_means(tensor, dense)
    assert not tensor.to_torch().is_coalesced()
    assert_same(tensor.to_torch().to_dense().numpy(), dense)
    no_indices = torch.sparse_coo_tensor(torch.empty(0, 2, dtype=int), torch.ones(2, 3), (3,))
    assert_same(ust.asarray(no_indices).to_numpy(), np.float32([2, 2, 2]))


def test_conjugate_and_negative_bits():
    dense = DENSE + 1j * DENSE[::-1]
    x, tensor = torch.tensor(dense.T), ust.asarray(in_torch(dense, "csr"))
    for lazy in (x, x.conj(), x.conj().imag):
        plain = lazy.resolve_conj().resolve_neg().numpy()
        assert_same((tensor @ lazy).numpy(), dense @ plain)
        assert_means(ust.asarray(lazy, "csr"), plain)
    out = torch.zeros(6, 6, dtype=x.dtype).conj()
    ust.matmul(tensor, x, out)
    assert_same(out.resolve_conj().numpy(), dense @ dense.T)
    assert_means(ust.asarray(in_torch(dense, "coo").conj()), dense.conj())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.bool, torch.int8])
def test_narrow_torch_types(dtype):
    dense = torch.tensor(DENSE).to(dtype)
    tensor = ust.asarray(dense.to_sparse_csr())
    expected = (dense.double() @ dense.double().T).to(dtype)
    torch.testing.assert_close(tensor @ dense.T, expected, rtol=0, atol=0)
    torch.testing.assert_close(tensor.convert("coo").to_torch().to_dense(), dense)
    np.testing.assert_array_equal(tensor.to_scipy().toarray(), dense.double().numpy())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("transposed", [False, True])
def test_an_export_shares_all_or_none(format, transposed):
    tensor, dense = ust.asarray(DENSE, format), DENSE
    if transposed:
        tensor, dense = tensor.T, dense.T
    matrix, exported = tensor.to_scipy(), tensor.to_torch()
    assert_same(matrix.toarray(), dense)
    with torch.sparse.check_sparse_tensor_invariants():
        assert_same(copy.copy(exported).to_dense().numpy(), dense)
    assert len(sharing(tensor, scipy_arrays(matrix))) == 1
    assert len(sharing(tensor, torch_arrays(exported))) == 1


@pytest.mark.parametrize("index", ["uint8", "int16", "int32", "int64", "uint64"])
def test_sorting_an_export_does_no_damage(index):
    pos, crd = np.array([0, 3, 4], index), np.array([2, 0, 2, 1], index)
    tensor = ust.from_levels("csr", (2, 3), {1: pos}, {1: crd}, [1.0, 2, 4, 8])
    dense = np.array([[2.0, 0, 5], [0, 8, 0]])
    assert_means(tensor, dense)
    assert_same(tensor.to_torch().to_dense().numpy(), dense)
    assert tensor.to_scipy().max() == 8
    assert_means(tensor, dense)


SCIPY_CHANGES = {
    "write": lambda m: np.multiply(m.data, 3, out=m.data),
    "rebind": lambda m: setattr(m, "data", 2 * m.data),
    "retype": lambda m: setattr(m, "data", m.data.astype("f4")),
    "insert": lambda m: m.__setitem__((0, 1), 5) if m.format in ("csr", "csc") else None,
    "setdiag": lambda m: m.setdiag(7) if m.format != "bsr" else None,
    "grow": lambda m: m.resize(6, 6),
    "shrink": lambda m: m.resize(2, 2),
    "sum": lambda m: m.sum(),
    "sort": lambda m: getattr(m, "sort_indices", m.sum)(),
    "sum_duplicates": lambda m: getattr(m, "sum_duplicates", m.sum)(),
    "eliminate_zeros": lambda m: getattr(m, "eliminate_zeros", m.sum)(),
    "compact_transpose": lambda m: getattr(m.T, "eliminate_zeros", m.sum)(),
}


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("change", SCIPY_CHANGES)
def test_a_view_follows_scipy(name, change):
    arrays = [1.0, 0, 2, 4, 8, 3], [3, 0, 3, 2, 1, 0], [0, 3, 5, 5, 6]
    matrix = sp.csr_array(arrays, shape=(4, 4)).asformat(name)
    tensor = ust.asarray(matrix)
    transposed = tensor.T
    assert_means(tensor, matrix.toarray())
    assert_means(transposed, matrix.toarray().T)
    SCIPY_CHANGES[change](matrix)
    dense = matrix.toarray()
    x = np.ones(len(dense))
    assert_same(transposed @ x, dense.T @ x)
    assert_means(tensor, dense)
    assert_means(tensor.T, dense.T)


@pytest.mark.parametrize("format", [None, "coo", "csr"])
def test_a_view_follows_a_reshaped_array(format):
    source = np.arange(12.0)
    view = ust.asarray(source)
    source.resize((3, 4), refcheck=False)
    assert_means(view.convert(format) if format else view, source)


TORCH_CHANGES = {
    "write": lambda t: torch_arrays(t)[0].__imul__(3),
    "scale": lambda t: t.mul_(2),
    "share": lambda t: (t._values() if t.is_sparse else t.values()).share_memory_(),
    "zero": lambda t: t.zero_(),
    "add": lambda t: t.add_(torch.eye(6, 8, dtype=t.dtype).to_sparse(layout=t.layout)),
    "copy": lambda t: t.copy_(torch.tensor(DENSE[::-1].copy()).to_sparse(layout=t.layout)),
    "copy_data": lambda t: t.data.copy_(torch.tensor(-DENSE).to_sparse(layout=t.layout)),
    "transpose": lambda t: t.t_() if t.is_sparse else None,
}


@pytest.mark.parametrize("layout", ["csr", "coo"])
@pytest.mark.parametrize("change", TORCH_CHANGES)
def test_a_view_follows_sparse_torch(layout, change):
    source = in_torch(DENSE, layout)
    tensor = ust.asarray(source)
    transposed = tensor.T
    assert_means(tensor, DENSE)
    assert_means(transposed, DENSE.T)
    TORCH_CHANGES[change](source)
    assert_means(transposed, source.to_dense().numpy().T)
    assert_means(tensor, source.to_dense().numpy())


def test_a_view_follows_dense_torch():
    source = torch.tensor(DENSE)
    tensor = ust.asarray(source)
    for change in (
        lambda t: t.resize_(60, 80).fill_(1),
        torch.Tensor.share_memory_,
        torch.Tensor.t_,
    ):
        change(source)
        assert_means(tensor.convert("csr"), np.array(source.tolist()))


def test_raw_arrays_from_torch_are_followed_into_shared_memory():
    size = 100_000
    crd, val = torch.arange(size), torch.arange(float(size))
    tensor = ust.from_levels("coo", (size,), {0: [0, size]}, {0: crd}, val)
    for moved, factor in ((val, 2), (crd, 4)):
        tensor @ np.ones(size, "f4")
        moved.share_memory_()
        val.numpy()[...] *= 2
        assert np.shares_memory(tensor.crd(0), crd.numpy())
        assert_same(tensor.to_numpy(), factor * np.arange(size, dtype="f4"))


def test_reading_a_torch_tensor_leaves_it_resizable():
    values = torch.ones(3)
    ust.from_coords([[0, 1, 2]], values, (3,))
    ust.asarray(values, "coo") @ values
    values.resize_(100)


def test_copy_and_dtype():
    matrix = sp.csr_array(DENSE)
    tensor = ust.asarray(matrix, "csr", "float64", copy=False)
    assert ust.asarray(tensor) is tensor
    assert sharing(tensor, scipy_arrays(matrix)) == {True}
    for options in ({"copy": True}, {"dtype": "float32"}, {"dtype": torch.int8}, {"format": "coo"}):
        made = ust.asarray(matrix, **options)
        assert sharing(made, scipy_arrays(matrix)) == {False}
        assert_means(made, DENSE.astype(made.dtype))
    for source, options in (
        (matrix, {"dtype": "float32"}),
        (matrix, {"format": "csc"}),
        (matrix.tolil(), {}),
        (unaligned(DENSE), {}),
        (DENSE.tolist(), {}),
    ):
        with pytest.raises(ValueError, match="copy=False"):
            ust.asarray(source, copy=False, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_copies_are_independent(format):
    tensor = ust.asarray(DENSE.copy(), format).T
    copies = [copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor))]
    copies.append(ust.asarray(tensor, copy=True))
    tensor.val[...] = 0
    for each in copies:
        assert each.format == tensor.format
        assert_means(each, DENSE.T)


def test_repr():
    text = repr(ust.asarray(sp.eye_array(1000, format="csr", dtype="f4")))
    for part in ("(1000, 1000)", "float32", "1,000 stored", "j: compressed", "crd(1) = [0 1 2"):
        assert part in text
    assert len(text) < 400
    assert "()" in repr(ust.asarray(1.0))


@pytest.mark.parametrize(
    ("left", "right"),
    [("f4", "f8"), ("i8", "f4"), ("i1", "u1"), ("?", "i2"), ("f2", "i4"), ("c8", "f8")],
)
def test_results_follow_the_dense_operand(left, right):
    a, x = abs(DENSE).astype(left), abs(DENSE.T).astype(right)
    tensor, y = ust.asarray(a, "csr"), torch.tensor(x)
    assert_same(tensor @ x, a @ x)
    assert_same(x @ tensor, x @ a)
    dtype = torch.promote_types(torch.tensor(a).dtype, y.dtype)
    torch.testing.assert_close(tensor @ y, torch.tensor(a @ x).to(dtype))
    torch.testing.assert_close(y @ tensor, torch.tensor(x @ a).to(dtype))
    assert (y @ tensor).is_contiguous()


@pytest.mark.parametrize("format", ["csr", "dense"])
def test_the_format_does_not_decide_the_library_of_a_result(format):
    tensor = ust.asarray(torch.tensor(DENSE), format)
    assert type(tensor @ DENSE.T) is type(DENSE.T @ tensor) is np.ndarray
