"""Random formats, shapes, types and strides against dense NumPy.

Each seed runs compiled, against guard pages or interpreted on the CPU, on one thread or split, or
else on a GPU (or its stand-in). UST_TEST_SEEDS runs more of them.
"""

import os
import pickle
from importlib import import_module

import numpy as np
import pytest
from support import (
    DTYPES,
    EXTENTS,
    assert_same,
    assert_stores,
    dense_product,
    pick,
    random_format,
    random_values,
    restrided,
    scrambled,
)

import ust

SEEDS = range(int(os.environ.get("UST_TEST_SEEDS", "100")))


class Draw:
    """A seeded generator, and the device that its tensors and arrays are put on."""

    def __init__(self, seed, device):
        self.rng, self.device = np.random.default_rng(seed), device

    def tensor(self, shape, dtype):
        rng = self.rng
        dense = random_values(rng, shape, dtype, density=pick(rng, [0.02, 0.2, 0.2, 0.9]))
        source = scrambled(rng, dense) if rng.random() < 0.4 else ust.asarray(restrided(rng, dense))
        source = source.to(self.device)
        if rng.random() < 0.1 and source.format.is_sparse:
            return source, dense
        return source.convert(random_format(rng, len(shape))), dense

    def array(self, values):
        return restrided(self.rng, values, np if self.device == "cpu" else import_module("cupy"))


@pytest.fixture(params=[(seed, device) for device in ("cpu", "cuda") for seed in SEEDS], ids=str)
def draw(request):
    seed, device = request.param
    if device == "cuda":
        request.getfixturevalue("gpu")
    elif seed % 2:
        request.getfixturevalue("eager_threads")
    if seed % 5 == 4:
        request.getfixturevalue("interpreted")
    elif seed % 5:
        request.getfixturevalue("guarded")
    return Draw(seed, device)


def random_shape(rng):
    ndim = pick(rng, [1, 2, 2, 2, 3, 4])
    return tuple(pick(rng, [*EXTENTS[: 5 if ndim > 2 else None], 4, 6]) for _ in range(ndim))


def test_conversion(draw):
    rng = draw.rng
    tensor, dense = draw.tensor(random_shape(rng), pick(rng, DTYPES))
    order = tuple(rng.permutation(dense.ndim))
    format = random_format(rng, dense.ndim)
    converted = tensor.transpose(order).convert(format)
    assert converted.format == format == ust.TensorFormat(str(format))
    assert_stores(converted, dense.transpose(order))
    assert_same(tensor.to_numpy(), dense)
    assert_stores(pickle.loads(pickle.dumps(converted)), dense.transpose(order))


def test_sum(draw):
    rng = draw.rng
    shape, dtype = random_shape(rng), pick(rng, DTYPES)
    (a, dense_a), (b, dense_b) = (draw.tensor(shape, dtype) for _ in range(2))
    a, b = (each if each.format.is_sparse else each.convert("csf") for each in (a, b))
    if dtype == "bool" or rng.random() < 0.5:
        assert_stores(a + b, dense_a + dense_b)
    else:
        assert_stores(a - b, dense_a - dense_b)


def test_product(draw):
    rng = draw.rng
    dtype = pick(rng, ["float32", "float64", *DTYPES])
    rows, inner = pick(rng, [*EXTENTS, 40]), pick(rng, [*EXTENTS, 40])
    columns = pick(rng, [0, 1, 2, 7, 8, 16, 33, 70, 150])
    batch = [pick(rng, [1, 2, 3]) for _ in range(pick(rng, [0, 0, 0, 1, 2]))]

    def shape(matrix):
        if rng.random() < 0.25:
            return (inner,)
        return (
            *(pick(rng, [size, size, 1]) for size in batch[rng.integers(len(batch) + 1) :]),
            *matrix,
        )

    on_left = rng.random() < 0.6
    tensor, dense = draw.tensor(shape((rows, inner) if on_left else (inner, rows)), dtype)
    x = random_values(rng, shape((inner, columns) if on_left else (columns, inner)), dtype)
    operands = (tensor, draw.array(x)) if on_left else (draw.array(x), tensor)
    expected = dense_product(*((dense, x) if on_left else (x, dense)), dtype)
    if rng.random() < 0.5:
        assert_same(operands[0] @ operands[1], expected)
        return
    before = random_values(rng, expected.shape, dtype)
    out = draw.array(before.copy())
    alpha, beta = (1, 0) if dtype == "bool" else (pick(rng, [1, 2]), pick(rng, [0, 1, 3]))
    expected = np.asarray(expected * np.array(alpha, dtype) + before * np.array(beta, dtype))
    assert ust.matmul(*operands, out, alpha, beta) is out
    assert_same(out, expected)
