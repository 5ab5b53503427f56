"""Plans for several sparse operands: their order of growth, and the paths that size decides."""

import operator

import numpy as np
import pytest
import scipy.sparse
from support import assert_same, assert_stores, random_values

import ust
from ust.planner import kept, memory
from ust.planner.formulas import appenders, cpu_appenders, joins

N = 300_000  # a plan that takes N * N steps would not finish


def line(axis):
    """An N by N matrix with one full row or column."""
    coords = [np.zeros(N, int), np.arange(N)]
    return ust.from_coords(coords[:: 1 - 2 * axis], np.ones(N), (N, N), "csr")


def identity():
    return ust.asarray(scipy.sparse.eye_array(N, format="csr"))


def test_a_sparse_mask_leads_a_product_that_would_be_full():
    result = ust.einsum("ij,ik,kj->ij", identity(), line(1), line(0))
    assert (result.nse, result.sum()) == (N, N)
    assert (identity() * 2).sum() == 2 * N


@pytest.mark.parametrize("subscripts", ["ij,jk,kl->il", "kl,jk,ij->il"])
def test_a_chain_avoids_the_pair_that_would_be_full(subscripts):
    first = ust.from_coords([[7], [5]], [2.0], (N, N), "csr")
    operands = [first, line(1), line(0)]
    result = ust.einsum(subscripts, *(operands if subscripts[0] == "i" else operands[::-1]))
    assert (result.nse, result.sum()) == (N, 2 * N)


def test_a_vector_is_taken_through_a_chain_from_its_end():
    x = np.ones(N)
    assert_same(ust.einsum("ij,jk,k->i", line(1), line(0), x), np.full(N, float(N)))
    assert ust.einsum("ij,jk->", line(1), line(0)) == N * N
    assert ust.einsum("ij,ji->", line(1), line(0)) == N


def test_dense_factors_are_only_sampled():
    u = np.ones((N, 3))
    assert ust.einsum("ij,ik,jk->", identity(), u, u) == 3 * N
    assert_same(ust.einsum("ij,ik,jk,jl->il", identity(), u, u, u), 3 * u)


def test_a_matrix_that_is_a_quarter_full_is_still_sampled():
    s = scipy.sparse.random_array((4000, 128), density=0.25, format="csr", rng=0)
    plan = ust.plan(ust.einsum, "ij,ik,jk->ij", s, np.ones((4000, 64)), np.ones((128, 64)))
    assert "BLAS" not in str(plan)


def test_dense_parts_go_to_blas():
    a, x, w = ust.asarray(np.tri(64), "csr"), np.ones((64, 64)), np.ones((64, 8))
    text = str(ust.plan(ust.einsum, "ij,jk,kl->il", a, x, w))
    assert text.count("by BLAS") == 1


@pytest.mark.parametrize("format", ["coo", "dcsr", "dcsc"])
def test_work_follows_the_entries_when_the_extents_are_huge(format):
    n, places = 2**40, [[5, 2**31 + 5, 2**39], [2**31 + 5, 2**39, 5]]
    a = ust.from_coords(places, [1.0, 2.0, 4.0], (n, n), format)
    square = (a @ a).convert("coo")
    assert [square.crd(k).tolist() for k in range(2)] == [places[0], [2**39, 5, 2**31 + 5]]
    assert square.val.tolist() == [2, 8, 4]
    assert ((a + a.T).nse, (a * a.T).nse) == (6, 0)
    assert ust.einsum("ij,jk,ki->", a, a, a) == 24
    assert ust.einsum("ij,ik->", a, a) == 21


@pytest.mark.parametrize("columns", [60, 4_096, 4_097, 270_000])
@pytest.mark.parametrize("terms_per_word", [0.1, 100, 1e9])
def test_each_number_of_tiers_lists_columns_in_order(columns, terms_per_word, monkeypatch, request):
    monkeypatch.setattr(joins, "_TERMS_PER_WORD", terms_per_word)
    request.addfinalizer(kept.forget)
    kept.forget()
    rng = np.random.default_rng(columns)
    a = scipy.sparse.random_array((60, 50), density=0.6, format="csr", rng=rng)
    places = rng.integers(50, size=4000), rng.choice(rng.integers(columns, size=900), 4000)
    places[1][0] = columns - 1
    b = scipy.sparse.csr_array((np.ones(4000), places), (50, columns))
    assert "marks" in str(ust.plan(ust.matmul, a, b))
    result, expected = (ust.asarray(a) @ ust.asarray(b)).to_scipy(), (a @ b).sorted_indices()
    assert_same(result.indices, expected.indices)
    np.testing.assert_allclose(result.data, expected.data)


@pytest.mark.parametrize("room", [0, 700, 3000])
@pytest.mark.parametrize("mode", ["interpreted", "eager_threads"])
def test_tasks_that_run_out_of_room_are_done_again(room, mode, monkeypatch, request):
    request.getfixturevalue(mode)
    monkeypatch.setattr(cpu_appenders, "_STAGED_BYTES", room)
    request.addfinalizer(kept.forget)
    kept.forget()
    rng = np.random.default_rng(0)
    a, b = (random_values(rng, (23, 23), "float64", 0.3) for _ in range(2))
    left, right = ust.asarray(a, "csr"), ust.asarray(b, "csr")
    assert_stores(left @ right, a @ b)
    assert_stores(left - right, a - b)
    assert_stores(left * right, a * b)
    assert_stores(ust.einsum("ij,ik,kj->ij", left, right, right), a * (b @ b))
    assert_stores(left.convert("bsr(2, 3)") + right.convert("bsr(2, 3)"), a + b)


def test_positions_widen_when_the_count_outgrows_them(monkeypatch, request):
    monkeypatch.setattr(cpu_appenders, "NARROW", 10)
    monkeypatch.setattr(appenders, "result_type", _widening(appenders.result_type))
    request.addfinalizer(kept.forget)
    kept.forget()
    dense = np.ones((6, 6))
    result = ust.asarray(dense, "csr") @ ust.asarray(dense, "csr")
    assert result.pos(1).dtype == np.int64
    assert_stores(result, dense @ dense)


def _widening(result_type):
    """As if 32 bits could count only to 10, with whatever default an appender starts from."""

    def typed(format, shape, dtype, entries, bits):
        return result_type(format, shape, dtype, 2**32 if entries == 36 else entries, bits)

    return typed


def test_a_result_past_memory_is_refused_before_it_is_counted_to_the_end(monkeypatch, request):
    monkeypatch.setattr(memory, "PHYSICAL", 2**28)
    request.addfinalizer(kept.forget)
    kept.forget()
    with pytest.raises(MemoryError, match=r"at least [\d,]+ entries.*mask"):
        line(1) @ line(0)


def test_skew_is_seen_whatever_the_order_of_operands():
    """Each factor has N entries, so only where they lie tells the two orders apart."""
    for operands in ([line(1), line(0), line(1)], [line(0), line(1), line(0)]):
        result = ust.einsum("ij,jk,kl->il", *operands)
        assert (result.nse, result.sum()) == (N, N * N)


def _rows(rng, lengths, columns, dtype, step):
    """Columns are drawn from few places near the end, so that two such matrices often meet."""
    places = [columns - 1 - step * np.sort(rng.choice(90, n, replace=False))[::-1] for n in lengths]
    values = random_values(rng, (sum(lengths),), dtype, 1)
    arrays = values, np.concatenate(places), np.cumsum([0, *lengths])
    return scipy.sparse.csr_array(arrays, (len(lengths), columns))


@pytest.mark.parametrize(
    ("format", "dtype", "columns", "longest"),
    [
        ("csr", "float64", 90, 90),
        ("csr", "float32", 90, 4),
        ("csr", "complex128", 2**20, 40),
        ("coo", "int8", 2**30 - 1, 40),
        ("dcsr", "float64", 2**30, 40),
    ],
)
def test_rows_of_every_length_are_merged(format, dtype, columns, longest):
    rng = np.random.default_rng(columns)
    a, b = (
        _rows(rng, rng.integers(longest + 1, size=120), columns, dtype, columns // 90)
        for _ in range(2)
    )
    for operation in (operator.sub, operator.mul, operator.ne):
        result = operation(ust.asarray(a, format), ust.asarray(b, format))
        found, expected = result.convert("csr").to_scipy(), operation(a, b)
        found.eliminate_zeros()
        for name in ("indptr", "indices", "data"):
            np.testing.assert_allclose(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize("format", ["csr", "coo", "dcsr"])
def test_a_mask_meets_rows_that_are_far_longer_or_lie_beside_it(format):
    rng, side = np.random.default_rng(1), 150
    band = abs(np.subtract.outer(*[np.arange(side)] * 2)) < 9
    mask, a = (random_values(rng, band.shape, "float64", share) * band for share in (0.9, 0.3))
    mask[::3] *= rng.random((side // 3, side)) < 0.15
    a[::50] = random_values(rng, (3, side), "float64", 0.9)
    a[:, 20] = 1
    operands = [ust.asarray(each, format) for each in (mask, a, a)]
    assert "a search of" in str(ust.plan(ust.einsum, "ij,ik,kj->ij", *operands))
    result = ust.einsum("ij,ik,kj->ij", *operands)
    assert_stores(result, mask * (a @ a))
    assert result.nse == np.count_nonzero(mask * (abs(a) @ abs(a)))
