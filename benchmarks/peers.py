"""The libraries that ust is compared with, each called in its fastest way."""

import ctypes
import operator
import os
import warnings
import weakref
from ctypes import byref, c_int, c_void_p
from functools import cache, partial
from importlib import metadata

import inputs
import numpy as np
from scipy.sparse import csr_array

from ust.planner import recycling
from ust.timing import Call

# Each library stands for the fastest of its calls.
TORCH = ("torch", "torch reduce")
ALL = ("SciPy", *TORCH, "MKL")

# MKL's enumerations.
ZERO_BASED = 0
NON_TRANSPOSE = 10
GENERAL, LOWER, NON_UNIT = 20, 40, 50
AGGRESSIVE_MEMORY = 81
ROW_MAJOR = 101
EXPECTED_CALLS = 1_000_000


class Description(ctypes.Structure):
    _fields_ = (("type", c_int), ("mode", c_int), ("diagonal", c_int))


@cache
def load_torch():
    """torch is imported on demand, because one suite runs in a process without it."""
    import torch

    warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta")
    torch.sparse.check_sparse_tensor_invariants.disable()
    return torch


@cache
def load_mkl() -> ctypes.CDLL | None:
    try:
        files = metadata.files("mkl") or ()
    except metadata.PackageNotFoundError:
        return None
    path = next((file for file in files if file.name.startswith("libmkl_rt.so")), None)
    # With torch's OpenMP loaded first, MKL shares its threads and does not spin against them.
    load_torch()
    os.environ["MKL_THREADING_LAYER"] = "GNU"
    return ctypes.CDLL(str(path.locate())) if path else None


def product(left, right) -> Call:
    return partial(operator.matmul, left, right)


def all_products(matrix: csr_array, dense: np.ndarray) -> dict[str, Call]:
    calls = {"SciPy": product(matrix, dense), **torch_products(matrix, dense)}
    if mkl := load_mkl():
        calls["MKL"] = mkl_product(mkl, matrix, dense)
    return calls


def torch_csr(matrix: csr_array):
    """The indices stay at 32 bits; torch would narrow 64-bit ones again in every call."""
    torch = load_torch()
    arrays = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(*arrays, matrix.shape)


def torch_products(matrix: csr_array, dense: np.ndarray) -> dict[str, Call]:
    torch = load_torch()
    left, right = torch_csr(matrix), torch.from_numpy(dense)
    if dense.ndim == 1:
        return {"torch": partial(torch.mv, left, right)}
    shape = (matrix.shape[0], dense.shape[1])

    def multiply():
        # `left @ right` runs the same kernel, but only after filling the output with zeros.
        output = right.new_empty(shape)
        return torch.addmm(output, left, right, beta=0, out=output)

    # With a named reduction torch runs a kernel of its own, which wins on wide operands.
    return {"torch": multiply, "torch reduce": partial(torch.sparse.mm, left, right, "sum")}


def mkl_product(mkl: ctypes.CDLL, matrix: csr_array, dense: np.ndarray) -> Call:
    """The inspector runs here, untimed. The call that is returned runs the executor."""
    letter, scalar = {"f": ("s", ctypes.c_float), "d": ("d", ctypes.c_double)}[dense.dtype.char]
    # MKL keeps these pointers and may write through them, so it gets arrays of its own.
    owned = matrix.copy()
    handle, description = c_void_p(), Description(GENERAL, LOWER, NON_UNIT)
    arrays = (owned.indptr, owned.indptr[1:], owned.indices, owned.data)
    create = getattr(mkl, f"mkl_sparse_{letter}_create_csr")
    require(create(byref(handle), ZERO_BASED, *matrix.shape, *map(pointer, arrays)))

    operands = (NON_TRANSPOSE, scalar(1), handle, description)
    shape, dtype = (matrix.shape[0], *dense.shape[1:]), dense.dtype
    if dense.ndim == 1:
        hinted = mkl.mkl_sparse_set_mv_hint(handle, NON_TRANSPOSE, description, EXPECTED_CALLS)
        kernel = getattr(mkl, f"mkl_sparse_{letter}_mv")
        execute, trailing = partial(kernel, *operands, pointer(dense), scalar(0)), ()
        # Aligning a vector costs more in Python than it gains.
        allocate = recycling.empty if 8 * shape[0] >= recycling.LEAST else np.empty
    else:
        columns = dense.shape[1]
        hinted = mkl.mkl_sparse_set_mm_hint(
            handle, NON_TRANSPOSE, description, ROW_MAJOR, columns, EXPECTED_CALLS
        )
        kernel = getattr(mkl, f"mkl_sparse_{letter}_mm")
        execute = partial(kernel, *operands, ROW_MAJOR, pointer(dense), columns, columns, scalar(0))
        trailing, allocate = (columns,), inputs.aligned_empty
    require(hinted)
    require(mkl.mkl_sparse_set_memory_hint(handle, AGGRESSIVE_MEMORY))
    require(mkl.mkl_sparse_optimize(handle))

    def multiply():
        output = allocate(shape, dtype)
        # This is the cheapest pointer that ctypes offers: `.ctypes` takes a microsecond.
        require(execute(byref(ctypes.c_char.from_buffer(output)), *trailing))
        return output

    weakref.finalize(multiply, lambda kept: mkl.mkl_sparse_destroy(handle), owned)
    return multiply


def pointer(array: np.ndarray) -> c_void_p:
    return array.ctypes.data_as(c_void_p)


def require(status: int) -> None:
    if status:
        raise RuntimeError(f"MKL failed with status {status}")
