"""Other libraries' arrays as views, and back."""

import sys
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from . import cupy_arrays, numpy_arrays
from .library import Library
from .view import View

__all__ = [
    "Library",
    "View",
    "is_plain_array",
    "is_sparse",
    "is_spmatrix",
    "leading",
    "library_of",
    "view_of",
]


def library_of(array: Any) -> Library:
    """The library of a dense array. NumPy takes whatever no other library claims."""
    if type(array) is np.ndarray:
        return numpy_arrays.NUMPY
    if _is("cupy", "ndarray", array):
        return cupy_arrays.library(array.device.id)
    if _is("torch", "Tensor", array):
        return _module("torch_dense").library_of(array)
    return numpy_arrays.NUMPY


def leading(operands: Iterable[tuple[Library, bool]]) -> Library:
    """Whose arrays and types a result has, from each operand's library and whether it is an array.

    A dense array's library counts before a tensor's, and torch before the others.
    """
    default = numpy_arrays.NUMPY, False
    return max(operands, key=lambda each: (each[1], each[0].row_major), default=default)[0]


def is_plain_array(array: Any) -> bool:
    """Whether it is NumPy's or torch's, dense, on the host, and without a gradient."""
    if type(array) is np.ndarray:
        return True
    if (torch := sys.modules.get("torch")) is None or type(array) is not getattr(
        torch, "Tensor", 0
    ):
        return False
    return array.layout is torch.strided and array.is_cpu and not array.requires_grad


def is_sparse(array: Any) -> bool:
    if type(array) is np.ndarray or _is("cupy", "ndarray", array):
        return False
    if _is("torch", "Tensor", array):
        return array.layout != sys.modules["torch"].strided
    return _is_matrix(array) or _is("nvmath.sparse.ust", "Tensor", array)


def is_spmatrix(array: Any) -> bool:
    """Whether it is of one of SciPy's matrix classes, for which `*` is a matrix product."""
    return _is("scipy.sparse", "spmatrix", array)


def view_of(array: Any) -> View:
    if _is("torch", "Tensor", array):
        return _module("torch_tensors").view(array)
    if _is_matrix(array):
        return _module("matrices").view(array)
    if _is("nvmath.sparse.ust", "Tensor", array):
        return _module("nvmath_tensors").view(array)
    library = library_of(array)
    return numpy_arrays.view(library.native(array), library)


# An array of a library that nobody has imported cannot exist, so none is imported to find out.


def _is(module: str, name: str, array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def _is_matrix(array: Any) -> bool:
    scipy, cupyx = sys.modules.get("scipy.sparse"), sys.modules.get("cupyx.scipy.sparse")
    return bool((scipy and scipy.issparse(array)) or (cupyx and cupyx.issparse(array)))


@cache
def _module(name: str) -> Any:
    return import_module(f"{__name__}.{name}")
