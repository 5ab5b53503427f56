"""What `ust.superoptimize` gives: on hard values, in any format and type, and with gradients."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import torch
from program_support import (
    RANDOM,
    attention,
    close,
    dense,
    dense_attention,
    favour_plans,
    sampled,
    sparse,
    squared_error,
)

import ust


@pytest.fixture(autouse=True)
def plans_win(monkeypatch):
    favour_plans(monkeypatch)


@pytest.mark.parametrize("scale", [1, 1e3, 1e12])
def test_attention_with_large_logits_empty_rows_and_stored_zeros(scale):
    Q, K, V, M = dense(150, 16) * scale, dense(150, 16), dense(150, 24), sparse(150, 150)
    M.data[::7] = 0
    fast = ust.superoptimize(attention)
    close(fast(Q, K, V, M), dense_attention(Q, K, V, M), 1e-3)
    assert fast.report.is_fused


def test_heads_share_a_mask():
    Q, K, V, M = dense(3, 90, 8), dense(3, 90, 8), dense(3, 90, 20), sparse(90, 90)
    fast = ust.superoptimize(lambda Q, K, V, M: ust.softmax(Q @ K.mT, mask=M) @ V)
    close(fast(Q, K, V, M), [dense_attention(*each, M) for each in zip(Q, K, V)])
    assert "on the pattern of M" in fast.report.after


def test_infinite_logits_raise_no_alarm():
    def causal(Q, K, V, allowed):
        return ust.softmax(ust.where(allowed, Q @ K.T / 4, -np.inf)) @ V

    Q, K, V, allowed = dense(70, 16), dense(70, 16), dense(70, 16), np.tri(70, dtype=bool)
    fast = ust.superoptimize(causal)
    close(fast(Q, K, V, allowed), dense_attention(Q / 4, K, V, scipy.sparse.csr_array(allowed)))
    assert fast.report.is_fused


@pytest.mark.parametrize("noise", [1, 1e-2, 1e-4, 0])
def test_a_close_fit_does_not_cancel(noise):
    n, fast = 600, ust.superoptimize(squared_error)
    U = dense(n, 8) * (np.arange(n)[:, None] % 40 == np.arange(8))
    V = dense(n, 8) * (np.arange(n)[:, None] % 30 == np.arange(8))
    S = scipy.sparse.csr_array(U @ V.T)
    fast(S, dense(n, 8), dense(n, 8))
    assert "guarded" in fast.report.after
    S.data *= 1 + noise * dense(S.nnz)
    exact = ((S.toarray() - U.astype(float) @ V.T) ** 2).sum()
    written = ((S.toarray() - U @ V.T) ** 2).sum()
    assert abs(fast(S, U, V) - exact) <= 4 * abs(written - exact) + 1e-5 * exact


def test_a_difference_is_guarded_only_if_its_terms_are_exact():
    S, U, V = sparse(400, 400), dense(400, 4), dense(400, 4)
    gradient = ust.superoptimize(lambda S, U, V: (U @ V.T - S) @ V)
    close(gradient(S, U, V), (U @ V.T - S.toarray()) @ V)
    assert "distribute" in gradient.report.rewrites
    assert "guarded" not in gradient.report.after

    offsets = ust.superoptimize(lambda a, b, w: (a[:, None] - b) @ w)
    a, b, w = abs(dense(500)), -abs(dense(500)), abs(dense(500))
    offsets(a, b, w)
    assert "guarded" in offsets.report.after
    a, b = a + 1e5, b + 1e5
    close(offsets(a, b, w), (a[:, None] - b).astype(float) @ w)


def test_a_comparison_does_not_swallow_a_guard():
    def neighbours(X, Y):
        return ust.sum(ust.sum((X[:, None] - Y) ** 2, axis=2) < 50, axis=1)

    X, Y, fast = dense(200, 32), dense(200, 32), ust.superoptimize(neighbours)
    fast(X, Y)
    assert "guarded" in fast.report.after
    X, Y = np.rint(X) + 30_000, np.rint(Y) + 30_000
    np.testing.assert_array_equal(fast(X, Y), (((X[:, None] - Y) ** 2).sum(2) < 50).sum(1))


@pytest.mark.parametrize("poisoned", ["X", "W"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_values_that_are_not_finite_spread_as_written(poisoned, value):
    A, operands = sparse(300, 300, 0.02), {"X": dense(300, 64), "W": dense(64, 4)}
    fast = ust.superoptimize(lambda A, X, W: A @ X @ W)
    fast(A, **operands)
    assert "sum early" in fast.report.rewrites
    operands[poisoned][3, 1] = value
    with np.errstate(invalid="ignore"):
        close(fast(A, **operands), A @ operands["X"] @ operands["W"])


def test_rows_without_entries_are_not_divided_by_zero():
    A, X = abs(sparse(200, 200)), dense(200, 32)
    fast = ust.superoptimize(lambda A, X: (A / ust.sum(A, axis=1, keepdims=True)) @ X)
    fast(A + scipy.sparse.eye_array(200, dtype="f", format="csr"), X)
    close(fast(A, X), A @ X / np.maximum(A.sum(1), 1e-30)[:, None])


@pytest.mark.parametrize(
    "format", ["csc", "coo", "dcsr", "bsr(2, 2)", "dia", "ell", "delta(4)", "dia + csr"]
)
def test_any_format(format):
    S, U, V = sparse(40, 40), dense(40, 8), dense(40, 8)
    close(
        ust.superoptimize(sampled)(ust.asarray(S, format=format), U, V),
        (S.toarray() * (U @ V.T)) @ V,
    )


@pytest.mark.parametrize("format", ["csr", "bsr(4, 4)"])
def test_the_fill_of_a_tuned_tensor_is_no_entry(format):
    S, X = sparse(40, 40), dense(40, 8)
    T = ust.tune(S, X, formats=[format], budget=0.01)
    fast, stored = ust.superoptimize(lambda T, X: (T / T) @ X), S.toarray() != 0
    close(fast(T, X), stored @ X)


def test_duplicates_add_up_first():
    S = scipy.sparse.coo_array((dense(300), RANDOM.integers(0, 12, (2, 300))), shape=(12, 12))
    X = dense(12, 4)
    close(ust.superoptimize(lambda S, X: ust.tanh(S) @ X)(S, X), np.tanh(S.toarray()) @ X)


def test_results_of_every_kind():
    def several(S, T, U):
        scores = S * (U @ U.T)
        return {"edges": scores, "rest": [ust.sum(scores, axis=1), ust.sum(scores), S + T, U]}

    S, T, U = sparse(60, 60), sparse(60, 60), dense(60, 8)
    found, scores = ust.superoptimize(several)(S, T, U), S.toarray() * (U @ U.T)
    expected = [scores, scores.sum(1), scores.sum(), (S + T).toarray(), U]
    plain = several(ust.asarray(S), ust.asarray(T), U)
    for ours, theirs, values in zip(
        [found["edges"], *found["rest"]], [plain["edges"], *plain["rest"]], expected
    ):
        assert type(ours) is type(theirs)
        close(ours, values, 1e-4)
    assert (found["edges"].format, found["edges"].nse) == (plain["edges"].format, S.nnz)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex64", "int32"])
def test_types(dtype):
    X, A, B = (np.rint(dense(*shape)).astype(dtype) for shape in [(40, 6), (6, 30), (30, 3)])
    result = ust.superoptimize(lambda X, A, B: X @ A @ B)(X, A, B)
    assert result.dtype == dtype
    np.testing.assert_allclose(
        result.astype(complex), X.astype(complex) @ A.astype(complex) @ B.astype(complex), rtol=1e-2
    )


def test_empty_operands():
    fast = ust.superoptimize(lambda X, W: ust.exp(X @ W))
    close(fast(dense(3, 0), dense(0, 2)), np.ones((3, 2)))
    close(ust.superoptimize(sampled)(sparse(9, 9, 0), dense(9, 2), dense(9, 2)), np.zeros((9, 2)))


def test_gradients_match_torch():
    M = sparse(50, 50)
    M = M + scipy.sparse.eye_array(50, dtype="f", format="csr")
    QKV = [torch.randn(50, 8, requires_grad=True) for _ in range(3)]
    fast, allowed = ust.superoptimize(attention), torch.from_numpy(M.toarray() != 0)
    ours = fast(*QKV, M)
    theirs = torch.nn.functional.scaled_dot_product_attention(*QKV, allowed, scale=1.0)
    assert fast.report.is_fused
    for pair in zip(*(torch.autograd.grad(each.square().sum(), QKV) for each in (ours, theirs))):
        close(*pair, 1e-4)
    with torch.no_grad():
        assert not fast(*QKV, M).requires_grad


def test_a_gpu_runs_the_same_plans(cupy):
    from cupyx.scipy.sparse import csr_matrix

    Q, K, V, M = dense(12, 8), dense(12, 8), dense(12, 8), sparse(12, 12, 0.3)
    fast = ust.superoptimize(attention)
    result = fast(*map(cupy.asarray, (Q, K, V)), ust.asarray(M).to("cuda"))
    assert isinstance(result, cupy.ndarray)
    assert fast.report.is_fused
    close(result, dense_attention(Q, K, V, M))
    arguments = *map(cupy.asarray, (Q, K, V)), csr_matrix(scipy.sparse.csr_matrix(M))
    for _ in range(2):  # CuPy's own matrix is checked on the device
        close(fast(*arguments), dense_attention(Q, K, V, M))
