"""Sums of formats, against dense NumPy."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support import assert_same, dense_product, random_values

import ust

SUMS = ["dia + csr", "bsr(2, 3) + coo", "diai_compact + bsr(2, 2) + sell(4, 8)"]


def banded(dtype):
    rng = np.random.default_rng(0)
    dense = random_values(rng, (23, 19), dtype, density=0.08)
    dense[np.eye(23, 19, 1, bool) | np.eye(23, 19, -2, bool)] = 1
    dense[10:14, 3:9] = 1
    return dense, random_values(rng, (19, 5), dtype)


def test_text_and_objects():
    format = ust.TensorFormat("dia + (a, b) -> (a + b: compressed, a: range) + csr")
    assert format.parts == tuple(map(ust.TensorFormat, ["dia", "skewdiai", "csr"]))
    assert format == ust.TensorFormat(str(format)) == pickle.loads(pickle.dumps(format))
    assert ust.TensorFormat("dia") + ust.TensorFormat("csr") == ust.TensorFormat("dia + csr")
    assert ust.TensorFormat("csr + dia") != ust.TensorFormat("dia + csr") != ust.TensorFormat("dia")
    for text in ("dia +", "dense + csr", "csr + (i) -> (i: compressed)", " + ".join(["csr"] * 9)):
        with pytest.raises(ust.FormatError):
            ust.TensorFormat(text)


def test_each_part_takes_what_it_would_half_fill():
    dense = np.eye(8) + np.eye(8, k=6) * 2
    diagonals, rest = ust.asarray(dense, "dia + csr").parts
    assert_same(diagonals.to_numpy(), np.eye(8))
    assert_same(rest.to_numpy(), np.eye(8, k=6) * 2)


@pytest.mark.parametrize("format", SUMS)
@pytest.mark.parametrize("dtype", ["float64", "float16", "complex64", "int8", "bool"])
def test_operations(format, dtype):
    dense, x = banded(dtype)
    tensor = ust.asarray(dense, format)
    assert tensor.format == ust.TensorFormat(format)
    assert all(part.nse for part in tensor.parts)
    for _ in range(2):
        assert_same(tensor @ x, dense_product(dense, x, dtype))
        assert_same(tensor @ x[:, 0], dense_product(dense, x[:, 0], dtype))
    assert_same(x.T @ tensor.T, dense_product(x.T, dense.T, dtype))
    assert_same((tensor + tensor).to_numpy(), dense + dense)
    assert_same(tensor.convert("csc").to_numpy(), dense)
    for same in (
        pickle.loads(pickle.dumps(tensor)),
        copy.deepcopy(tensor),
        ust.asarray(tensor, copy=True),
    ):
        assert same.format == tensor.format
        assert_same(same.to_numpy(), dense)


def test_scaling_plans_and_other_libraries():
    dense, x = banded("float32")
    square, x = dense[:19], x.copy()
    tensor, expected = ust.asarray(square, "dia + csr"), 2 * square @ x + 3 * x
    assert_same((tensor @ torch.from_numpy(x)).numpy(), square @ x)
    plan = ust.plan(ust.matmul, tensor, x)
    assert str(plan).count("sum[") == 2
    assert_same(plan(tensor, x), square @ x)
    assert ust.matmul(tensor, x, out=x, alpha=2, beta=3) is x
    assert_same(x, expected)
    assert_same(tensor.to_scipy().toarray(), square)
    with pytest.raises(ValueError, match="parts"):
        tensor.pos(1)


def test_halves_are_rounded_once():
    dense = np.array([[2048, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 1]], np.float16)
    tensor = ust.asarray(dense, "dia + coo")
    x = np.array([1.001, 1, 1, 1], np.float16)
    assert_same(tensor @ x, (dense.astype("f4") @ x.astype("f4")).astype("f2"))


def test_on_a_gpu(gpu):
    import cupy

    dense, x = banded("float32")
    tensor = ust.asarray(dense, "csr").to("cuda").convert("dia + csr")
    assert_same(tensor @ cupy.asarray(x), dense @ x)
    assert_same(tensor.to_numpy(), dense)


def test_raw_arrays_are_for_one_part():
    with pytest.raises(ValueError, match="each part"):
        ust.from_levels("dia + csr", (2, 2))


def test_a_wider_out_widens_the_sums():
    tensor = ust.asarray(np.array([[100, 0, 100]], np.int8), "dia + csr")
    assert ust.matmul(tensor, np.ones(3, np.int8), np.ones(1, np.int64), beta=1) == 201


@pytest.mark.filterwarnings("error")
def test_overflow_is_as_silent_as_in_any_format():
    tensor = ust.asarray(np.full((1, 2), 60000, np.float16), "dia + csr")
    assert tensor @ np.ones(2, np.float16) == np.inf
    assert np.isnan(ust.matmul(tensor, np.array([np.inf, 1]), alpha=0))
