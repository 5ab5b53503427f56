"""`ust.superoptimize` as its users call it."""

import gc
import io
import pickle
import sys
import threading
import types
import weakref
from collections import namedtuple

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import torch
from processes import script
from random_programs import RandomProgram

import ust
from ust.superopt import search
from ust.superopt.rules import RULES, Rule
from ust.superoptimizer import Settings, Superoptimized, tuning
from ust.superoptimizer.tuning import Tuner

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def fused_plans_win(monkeypatch, request):
    """At these sizes the race is one of overheads, and the plans are what is to be tested."""
    monkeypatch.setattr(tuning, "_FEWEST_TIMED", 1)
    if "races" not in request.node.name:
        monkeypatch.setattr(Tuner, "_baselines", lambda self, entrants: ())


def dense(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def sparse(rows, columns, density=0.1):
    """With empty rows."""
    stored = (RANDOM.random((rows, columns)) < density) & (np.arange(rows) % 5 != 2)[:, None]
    return scipy.sparse.csr_array(dense(rows, columns) * stored)


def close(found, expected, tolerance=2e-5):
    found, expected = ust.asarray(found).to("cpu").to_numpy(), np.asarray(expected)
    assert found.shape == expected.shape
    scale = abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found.astype(float), expected, rtol=0, atol=tolerance * scale)


def attention(Q, K, V, M):
    return ust.softmax(Q @ K.T, mask=M) @ V


def dense_attention(Q, K, V, M):
    logits = np.where(M.toarray() != 0, Q.astype(float) @ K.T, -np.inf)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(scipy.special.softmax(logits, axis=-1)) @ V


def sampled(S, U, V):
    return (S * (U @ V.T)) @ V


def squared_error(S, U, V):
    return ust.sum((S - U @ V.T) ** 2)


@ust.superoptimize
def layer(X, W):
    """A docstring."""
    return ust.relu(X @ W)


def test_the_report_tells_the_whole_story():
    S, U, V = sparse(200, 200), dense(200, 16), dense(200, 16)
    fast = ust.superoptimize(sampled)
    with pytest.raises(RuntimeError, match="first call"):
        fast.report  # noqa: B018
    close(fast(S, U, V), (S.toarray() * (U @ V.T)) @ V)
    report = fast.report
    assert "S[i, k] * sum[" in report.before
    assert "on the pattern of S[i, k]" in report.after
    assert "restrict to a pattern" in report.rewrites
    assert "nse_S" in report.cost["gathered"]
    assert report.proved
    assert sum(report.generated.values()) > report.kept >= report.verified >= report.timed >= 1
    assert report.pruned["dominance"]
    assert all(
        word in str(report) for word in ("Before", "After", "proved equal", "generated", "pruned")
    )


def test_it_races_the_function_as_written():
    A, B, x = dense(600, 600), dense(600, 600), dense(600)
    fast = ust.superoptimize(lambda A, B, x: A @ B @ x)
    close(fast(A, B, x), A.astype(float) @ B @ x)
    times = {trial.name: trial.seconds for trial in fast.report.trials}
    assert times["unfused"]
    assert fast.report.trials[fast.report.chosen].seconds <= times["unfused"]


def test_it_races_and_keeps_a_function_that_nothing_beats(monkeypatch):
    def timed(self, entrant):
        entrant.trial.seconds = 1.0 if entrant.trial.name == "unfused" else 2.0
        return entrant

    monkeypatch.setattr(Tuner, "_timed", timed)
    A, X = sparse(30, 30), dense(30, 5)
    fast = ust.superoptimize(lambda A, X: (A @ X + 7, A * 2))
    for _ in range(2):
        total, doubled = fast(A, X)
        close(total, A @ X + 7)
        assert isinstance(doubled, ust.Tensor)
    assert fast.report.after == "unfused"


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


def test_a_first_call_with_a_nan_settles_nothing():
    A, X, W = sparse(300, 300, 0.02), dense(300, 64), dense(64, 5)
    fast = ust.superoptimize(lambda A, X, W: A @ X @ W * 2)
    close(fast(A, X, W * np.nan), np.full((300, 5), np.nan))
    assert not fast.report.is_fused
    for _ in range(3):
        close(fast(A, X, W), A @ X @ W * 2)
    assert fast.report.is_fused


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


def test_a_gpu_runs_the_same_plans(gpu):
    import cupy

    Q, K, V, M = dense(12, 8), dense(12, 8), dense(12, 8), sparse(12, 12, 0.3)
    fast = ust.superoptimize(attention)
    result = fast(*map(cupy.asarray, (Q, K, V)), ust.asarray(M).to("cuda"))
    assert isinstance(result, cupy.ndarray)
    assert fast.report.is_fused
    close(result, dense_attention(Q, K, V, M))


def test_a_new_shape_needs_no_new_search(monkeypatch):
    fast = ust.superoptimize(lambda A, X, W: ust.tanh(A @ X @ W))
    fast(sparse(300, 300), dense(300, 64), dense(64, 4))
    narrowing = fast.report.after
    monkeypatch.setattr(search, "search", None)
    A, X, W = sparse(500, 400), dense(400, 4), dense(4, 64)
    close(fast(A, X, W), np.tanh(A @ X @ W))
    assert fast.report.searched_before
    assert narrowing.index("W[") < narrowing.index("A[")
    assert fast.report.after.index("A[") < fast.report.after.index("W[")


def test_a_second_process_finds_everything_on_disk(tmp_path):
    program = """
        import numpy as np, ust
        X = np.random.default_rng(0).standard_normal((300, 8))
        fast = ust.superoptimize(lambda X: (X @ X.T) @ X)
        assert np.allclose(fast(X), X @ X.T @ X)
        print(fast.report.searched_before, fast.report.tuned_before, fast.report.after)
    """
    first, second = (script(program, UST_CACHE_DIR=tmp_path, PYTHONHASHSEED=n) for n in (1, 2))
    assert first.startswith("False False")
    assert second == first.replace("False False", "True True")


def test_an_interrupted_search_leaves_nothing_behind():
    interrupts = [KeyboardInterrupt]

    def interrupting(graph, node):
        if interrupts:
            raise interrupts.pop()
        return ()

    rules = (*RULES, Rule("interrupting", RULES[0].operator, interrupting))
    fast, X = Superoptimized(lambda X: (X @ X.T) @ X, Settings(rules=rules)), dense(200, 4)
    with pytest.raises(KeyboardInterrupt):
        fast(X)
    close(fast(X), X @ X.T @ X)
    assert not fast.report.searched_before


def test_a_wrong_rule_never_wins():
    def forgetful(graph, node):
        """exp(x) = x"""
        yield graph.scaled(node.operands[0], 3)

    settings = Settings(rules=(*RULES, Rule("forgetful", "exp", forgetful)))
    fast, X = Superoptimized(lambda X: ust.exp(X) @ X.T, settings), dense(50, 50)
    close(fast(X), np.exp(X) @ X.T)
    assert any(trial.note == "differs in finite fields" for trial in fast.report.trials)


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    ust.superoptimize(lambda x: ust.sum(ust.cos(x)))(dense(9))
    assert "Superoptimizing" in sys.stderr.getvalue()


def test_nothing_that_the_function_reads_goes_stale():
    X, state = dense(6, 6), namedtuple("State", "W")(dense(6, 6))
    scale, bias = 3.0, dense(6)
    captures = ust.superoptimize(lambda X: X @ (state.W * 2) + bias)
    scaled = ust.superoptimize(lambda X, more, power=1: (X @ more["W"][0]) ** power * scale)
    for W in (X, dense(6, 6)):  # at first, one array is both arguments
        close(captures(X), X @ (state.W * 2) + bias)
        close(scaled(X, {"W": [W]}), X @ W * scale)
        close(scaled(X, {"W": [W]}, power=2), (X @ W) ** 2 * scale)
        state.W[0] += 1
        scale, bias = 5.0, dense(6)


SCALE = 3.0


def scaled_by_a_global(X):
    return X * SCALE


def test_no_number_goes_stale_wherever_it_is(monkeypatch):
    class Options:
        scale = 3.0

    module, table, array = types.ModuleType("options"), {}, np.zeros(2)
    inner = ust.superoptimize(scaled_by_a_global)
    functions = [
        lambda X, _: scaled_by_a_global(X),
        lambda X, _: inner(X),
        lambda X, _: sum(X * SCALE / 2 for _ in range(2)),
        lambda X, _: X * Options.scale,
        lambda X, given: X * given.scale,
        lambda X, _: X * module.scale,
        lambda X, _: X * table["scale"],
        lambda X, _, table=table: X * table["scale"],
        lambda X, _: X * float(array.max()),
    ]
    X, fast = dense(6), [ust.superoptimize(each, budget=1) for each in functions]
    for scale in (3.0, 5.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        Options.scale = module.scale = table["scale"] = array[0] = scale
        for n, each in enumerate(fast):
            close(each(X, Options if n == 4 else None), X * scale)


def test_helpers_and_libraries_cost_no_new_trace(monkeypatch):
    def function(X):
        return ust.relu(np.tanh(scaled_by_a_global(X)).astype(np.float32)) + later

    fast, X = ust.superoptimize(function, budget=1), dense(6)
    later = 4.0
    expected = fast(X)
    monkeypatch.setattr(Superoptimized, "_trace", None)
    close(fast(X), expected)


@pytest.mark.parametrize("format", ["lil", "dok"])
def test_a_sparse_operand_that_is_copied_is_copied_again(format):
    S, U = sparse(30, 30).asformat(format), dense(30, 4)
    fast = ust.superoptimize(sampled, budget=1)
    for value in (3, 9):
        S[2, 1] = value
        close(fast(S, U, U), (S.toarray() * (U @ U.T)) @ U)


def test_what_would_differ_on_real_arrays_is_refused():
    def shifted(X, copies):
        Y = X * 3 if copies else X.T
        Y += 1
        return Y

    X, fast = dense(4, 4), ust.superoptimize(shifted, budget=1)
    for copies in (True, False):
        with pytest.raises(TypeError, match="in place"):
            fast(X, copies)
    with pytest.raises(TypeError, match="matrix product for a csr_matrix"):
        ust.superoptimize(lambda S, X: S * X)(scipy.sparse.csr_matrix(X), X)
    with pytest.raises(TypeError, match=r"write \.mT"):
        ust.superoptimize(lambda X: X.transpose(-2, -1))(torch.from_numpy(X))


def test_it_races_again_if_the_winner_on_disk_was_another_function(monkeypatch):
    def timed(self, entrant):
        entrant.trial.seconds = 1.0 if entrant.trial.name == "unfused" else 2.0
        return entrant

    monkeypatch.setattr(Tuner, "_timed", timed)
    X = torch.randn(7, 3)
    runs = ust.superoptimize(lambda X: ust.cos(X) * 7, budget=1)
    cannot = ust.superoptimize(lambda X: ust.cos(X.astype("float32")) * 7, budget=1)
    for fast in (runs, cannot):
        close(fast(X), X.cos() * 7)
    assert runs.report.before == cannot.report.before
    assert runs.report.after == "unfused" != cannot.report.after


def test_a_sparse_operand_is_read_live():
    S, U, fast = sparse(30, 30), dense(30, 4), ust.superoptimize(sampled)
    for change in (lambda: None, lambda: S.data.__imul__(2), lambda: S.setdiag(1)):
        change()
        close(fast(S, U, U), (S.toarray() * (U @ U.T)) @ U)


def test_no_argument_is_kept_alive():
    fast, S, U = ust.superoptimize(sampled), ust.asarray(sparse(30, 30)), dense(30, 4)
    fast(S, U, U + 1)
    references = weakref.ref(S), weakref.ref(U)
    del S, U
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_decorators_methods_nesting_and_pickles():
    class Model:
        W = dense(5, 5)

        @ust.superoptimize(budget=5)
        def forward(self, X):
            return layer(X, self.W) + 1

    model, X = Model(), dense(4, 5)
    for _ in range(2):
        model.W = dense(5, 5)
        close(model.forward(X), np.maximum(X @ model.W, 0) + 1)
    assert layer.__doc__ == "A docstring."
    assert pickle.loads(pickle.dumps(layer)) is layer
    S, U = sparse(9, 9), dense(9, 2)
    close(
        pickle.loads(pickle.dumps(ust.superoptimize(sampled)))(S, U, U),
        (S.toarray() * (U @ U.T)) @ U,
    )


def test_threads_share_a_function():
    fast, M, found = ust.superoptimize(attention), sparse(150, 150), {}
    inputs = [[dense(150, 16) for _ in range(3)] for _ in range(4)]

    def work(n):
        found[n] = [fast(*inputs[n], M) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for n, each in enumerate(inputs):
        close(np.array(found[n]), [dense_attention(*each, M)] * 20)


@pytest.mark.parametrize("seed", range(100, 104))
def test_it_races_random_programs(seed):
    program = RandomProgram(seed, depth=2)
    for found, expected in zip(ust.superoptimize(program)(*program.arguments), program.expected()):
        close(found, expected, 1e-9)


def test_errors():
    with pytest.raises(ValueError, match="positive number of seconds"):
        ust.superoptimize(sampled, budget=0)
    with pytest.raises(TypeError, match="takes a function"):
        ust.superoptimize(3)
    with pytest.raises(TypeError, match="returns arrays, not NoneType"):
        ust.superoptimize(lambda x: None)(dense(2))
    with pytest.raises(TypeError, match="cannot branch"):
        ust.superoptimize(lambda x: x if ust.sum(x) > 0 else -x)(dense(2))
