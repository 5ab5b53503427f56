"""What a superoptimized function takes and reads, none of which may go stale."""

import gc
import pickle
import threading
import types
import weakref
from collections import namedtuple

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import torch
from program_support import (
    attention,
    close,
    dense,
    dense_attention,
    favour_plans,
    sampled,
    sparse,
)

import ust
from ust.superoptimizer import Superoptimized, narrowing


@pytest.fixture(autouse=True)
def plans_win(monkeypatch):
    favour_plans(monkeypatch)


@ust.superoptimize
def layer(X, W):
    """A docstring."""
    return ust.relu(X @ W)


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


def test_a_sparse_operand_is_read_live():
    S, U, fast = sparse(30, 30), dense(30, 4), ust.superoptimize(sampled)
    for change in (lambda: None, lambda: S.data.__imul__(2), lambda: S.setdiag(1)):
        change()
        close(fast(S, U, U), (S.toarray() * (U @ U.T)) @ U)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "torch"])
def test_indices_that_are_written_by_hand_are_checked(layout):
    S, U, fast = sparse(30, 30, 0.3), dense(30, 4), ust.superoptimize(sampled, budget=1)
    given = S = S.asformat(layout.replace("torch", "csr"))
    if layout == "torch":
        given = torch.sparse_csr_tensor(
            *map(torch.from_numpy, (S.indptr, S.indices, S.data)), S.shape
        )
    indices = S.col if layout == "coo" else S.indices
    for new in (indices, indices[::-1].copy(), indices // 2):  # then unsorted, and duplicates
        indices[:] = new
        close(fast(given, U, U), (S.toarray() * (U @ U.T)) @ U)
    indices[5] = 10**6
    with pytest.raises(ValueError, match="out of range"):
        fast(given, U, U)


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_narrow_indices_are_kept_and_values_are_not(format, monkeypatch):
    monkeypatch.setattr(narrowing, "_LEAST_ENTRIES", 0)
    S, X = sparse(30, 2**16, 0.001), dense(2**16)
    tensor = ust.asarray(S.toarray(), format)
    narrow = narrowing.narrowed(tensor)
    assert narrow.crd(1).dtype == np.uint16
    assert narrow._current().shares_pattern(narrowing.narrowed(tensor)._current())
    fast = ust.superoptimize(lambda S, X: ust.tanh(S @ X), budget=1)
    for factor in (1, 3):
        tensor.val[...] *= factor
        close(fast(tensor, X), np.tanh(factor * (S @ X)))
    for other in (ust.asarray(S), ust.asarray(sparse(3, 2**16 + 1), copy=True)):
        assert narrowing.narrowed(other) is other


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


def test_errors():
    with pytest.raises(ValueError, match="positive number of seconds"):
        ust.superoptimize(sampled, budget=0)
    with pytest.raises(TypeError, match="takes a function"):
        ust.superoptimize(3)
    with pytest.raises(TypeError, match="returns arrays, not NoneType"):
        ust.superoptimize(lambda x: None)(dense(2))
    with pytest.raises(TypeError, match="cannot branch"):
        ust.superoptimize(lambda x: x if ust.sum(x) > 0 else -x)(dense(2))
