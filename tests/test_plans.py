"""`ust.plan`: what it says, what it can be reused for, and what it refuses."""

import gc
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import assert_same, random_values

import ust


def operands(rows=30, inner=20, columns=(16,), format="csr", density=0.3):
    rng = np.random.default_rng(rows)
    dense = random_values(rng, (rows, inner), "float32", density)
    return ust.asarray(dense, format), random_values(rng, (inner, *columns), "float32"), dense


def test_a_plan_explains_itself_and_compiles_nothing():
    tensor, x, _ = operands()
    before = ust.cache.info().compiled
    plan = ust.plan(ust.matmul, tensor, x)
    for words in (str(tensor.format), "(30, 20)", "sum[j](A[i, j] * x[j, k])", "windows of `i`"):
        assert words in str(plan)
    assert "define " in plan.source
    assert "A_crd1" in plan.kernels
    assert ust.cache.info().compiled == before


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dcsr", "bsr(2, 2)", "dia"])
@pytest.mark.parametrize("threaded", [False, True])
def test_a_plan_serves_other_sizes_and_patterns(format, threaded, request):
    if threaded:
        request.getfixturevalue("eager_threads")
    plan = ust.plan(ust.matmul, *operands(format=format)[:2])
    sizes = [(7, 5, (3,)), (0, 4, (2,)), (1, 1, (1,)), (90, 41, (70,)), (6, 8, ()), (6, 4, (0,))]
    for size in sizes:
        tensor, x, dense = operands(*size, format)
        assert_same(plan(tensor, x), dense @ x)
        out = np.asfortranarray(np.full_like(dense @ x, np.nan))
        assert plan(tensor, np.asfortranarray(x), out=out) is out
        assert_same(out, dense @ x)


def test_a_plan_serves_sorted_and_unsorted_patterns_alike():
    matrices = [sp.csr_array(([1.0, 2], crd, [0, 2]), shape=(1, 2)) for crd in ([0, 1], [1, 0])]
    x = np.array([1.0, 10])
    for planned, given in (matrices, matrices[::-1]):
        assert_same(ust.plan(ust.matmul, planned, x)(given, x), given @ x)


def test_a_plan_keeps_its_options_but_not_its_arrays():
    tensor, x, dense = operands()
    out = np.ones((30, 16), "f4")
    plan = ust.plan(ust.matmul, tensor, x, out=out, alpha=2, beta=3)
    assert_same(plan(tensor, x, out.copy()), 2 * dense @ x + 3)
    assert_same(plan(sp.csr_array(dense), torch.tensor(x), beta=0).numpy(), 2 * dense @ x)
    references = [weakref.ref(each) for each in (tensor, x, out)]
    del tensor, x, out
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_other_operations():
    (a, x, dense_a), (b, _, dense_b) = operands(), operands(format="csc", density=0.6)
    difference = ust.plan(ust.subtract, a, b)
    assert "A[i, j] - B[i, j]" in str(difference)
    assert_same(difference(a, b).to_numpy(), dense_a - dense_b)
    conversion = ust.plan(ust.Tensor.convert, a, "bsr(2, 2)")
    assert "define " in conversion.source
    assert conversion(a).format == ust.TensorFormat("bsr(2, 2)")
    assert_same(ust.plan(ust.matmul, x.T, b.T)(x.T, b.T), x.T @ dense_b.T)
    blas = ust.plan(ust.matmul, dense_a, x)
    assert "BLAS" in str(blas)
    assert_same(blas(dense_a, x), dense_a @ x)


def test_any_operation_can_be_planned():
    (a, x, dense), (b, y, other) = operands(), operands(12, 20)
    cases = [
        (ust.einsum, lambda a, x: ("ij,jk->k", a, x), {}, (other @ y).sum(0)),
        (ust.matmul, lambda a, x: (a, a.T), {"alpha": 2}, 2 * other @ other.T),
        (ust.matmul, lambda a, x: (a, x), {"epilog": ust.relu}, np.maximum(other @ y, 0)),
        (ust.Tensor.sum, lambda a, x: (a,), {"axis": 0}, other.sum(0)),
        (ust.Tensor.map, lambda a, x: (a, ust.square), {}, other**2),
        (ust.reshape, lambda a, x: (a, -1), {}, other.ravel()),
    ]
    for operation, arguments, options, expected in cases:
        plan = ust.plan(operation, *arguments(a, x), **options)
        assert "define " in plan.source
        assert str(dense.shape) in str(plan)
        assert_same(ust.asarray(plan(*arguments(b, y))).to_numpy(), expected)
        assert (
            "__global__" in ust.plan(operation, *arguments(a, x), **options, target="sm_90").source
        )
        with pytest.raises(TypeError, match="the plan is for"):
            plan(*arguments(b.convert("coo"), y))
    out = np.zeros(30, "f4")
    ust.plan(ust.sum, a, 1, out=out)
    assert not out.any()


def test_refusals():
    tensor, x, _ = operands()
    plan = ust.plan(ust.matmul, tensor, x)
    for wrong in ((tensor.convert("coo"), x), (tensor, x.astype("f8")), (x.T, tensor.T)):
        with pytest.raises(TypeError, match="the plan is for"):
            plan(*wrong)
    with pytest.raises(TypeError, match="missing 1 required"):
        plan(tensor)
    with pytest.raises(ValueError, match="20 columns"):
        plan(tensor, x[1:])
    with pytest.raises(TypeError, match="plan takes one of"):
        ust.plan(np.matmul, tensor, x)
    with pytest.raises(ValueError, match="a target is"):
        ust.plan(ust.matmul, tensor, x, target="mmx")
    with pytest.raises(ValueError, match="without target="):
        ust.plan(ust.matmul, tensor, x, target="neon")(tensor, x)
