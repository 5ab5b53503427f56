"""Operands for tests on a GPU: a real one if there is one, and else the stand-in."""

from contextlib import contextmanager

import numpy as np
from support import random_values

import ust

LAYOUTS = ["csr", "csc", "coo", "dia"]
RNG = np.random.default_rng(0)
MATRIX = random_values(RNG, (24, 36), "float32", 0.3)
VECTOR, COLUMNS = (random_values(RNG, shape, "float32") for shape in (36, (36, 8)))


def on_gpu(dense=MATRIX, format="csr"):
    return ust.asarray(dense, format).to("cuda")


def shifted(cupy, array):
    """A copy that starts one element past an aligned address."""
    moved = cupy.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    moved[...] = cupy.asarray(array)
    return moved


@contextmanager
def never_waiting(gpu):
    if gpu is None:
        yield  # on a device, the tests that capture graphs would fail on a wait
        return
    before = gpu.waits
    yield
    assert gpu.waits == before
