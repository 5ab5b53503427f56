"""Operands and programs for the tests of `ust.superoptimize`."""

import numpy as np
import scipy.sparse
import scipy.special

import ust
from ust.superoptimizer import race
from ust.superoptimizer.race import Race

RANDOM = np.random.default_rng(0)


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


def favour_plans(monkeypatch):
    """At small sizes the race is one of overheads, and the plans are what is to be tested."""
    monkeypatch.setattr(race, "_FEWEST_TIMED", 1)
    monkeypatch.setattr(Race, "_baselines", lambda self, entrants: [])
