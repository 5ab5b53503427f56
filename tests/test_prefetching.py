"""Fetching ahead, which only operands beyond the cache ask for."""

import numpy as np
import pytest
from support import assert_stores, random_values

import ust
from ust.planner import cpu_schedules, kept


@pytest.mark.parametrize("format", ["csr", "coo", "dcsc", "bsr(2, 2)"])
@pytest.mark.parametrize("mode", ["interpreted", "guarded"])
def test_rows_are_fetched_ahead_without_reading_past_the_last_entry(
    format, mode, monkeypatch, request
):
    request.getfixturevalue(mode)
    monkeypatch.setattr(cpu_schedules, "_UNCACHED", 0)
    request.addfinalizer(kept.forget)
    kept.forget()
    rng = np.random.default_rng(0)
    dense, x = random_values(rng, (14, 14), "float32", 0.4), random_values(rng, (14, 32), "float32")
    tensor = ust.asarray(dense, format)
    assert "dense rows" in str(ust.plan(ust.einsum, "ij,ik,jk->ij", tensor, x, x))
    assert_stores(ust.einsum("ij,ik,jk->ij", tensor, x, x), dense * (x @ x.T))
    np.testing.assert_array_equal(tensor @ x, dense @ x)
