"""The sparse arrays and matrices of SciPy, and of CuPy, which follows its design."""

from collections.abc import Callable
from dataclasses import replace
from operator import is_
from typing import Any

import numpy as np

from ust.formats.axes import Remainder
from ust.formats.devices import device_of, module_of
from ust.formats.dtypes import Array, accumulator_type
from ust.formats.format import as_format
from ust.formats.storage import Storage
from ust.formats.validation import list_levels, validated, whole_root
from ust.planner.conversions.conversion import convert

from . import library_of
from .view import View, in_layout, never, shares_all


def view(matrix: Any) -> View:
    if matrix.format in ("lil", "dok"):  # they have no arrays to share
        return replace(
            view(matrix.tocsr()), shared=False, unchanged=never, renew=lambda: view(matrix)
        )
    library = library_of(matrix.data)
    with library.working():
        name, indices = _levels(matrix)
        format = as_format(name, len(matrix.shape))
        storage = validated(format, matrix.shape, indices, matrix.data)
    shared = shares_all(_arrays(matrix), [storage.val])
    return View(storage, library, _stamp(matrix) if shared else never, lambda: view(matrix), shared)


def _levels(matrix: Any) -> tuple[str, list[dict[str, Array]]]:
    if matrix.format == "coo":
        return "coo", list(list_levels(_arrays(matrix)[:-1]))
    if matrix.format == "dia":
        return "dia", [whole_root(matrix.offsets), {}]
    compressed = {"pos": matrix.indptr, "crd": matrix.indices}
    if len(matrix.shape) == 1:
        return "coo", [compressed]
    if matrix.format == "bsr":
        return f"bsr{matrix.blocksize}", [{}, compressed, {}, {}]
    return matrix.format, [{}, compressed]


def _arrays(matrix: Any) -> list[Array]:
    if matrix.format == "coo":
        if isinstance(matrix.data, np.ndarray):
            return [*matrix.coords, matrix.data]
        return [matrix.row, matrix.col, matrix.data][2 - matrix.ndim :]  # a vector has no row
    if matrix.format == "dia":
        return [matrix.offsets, matrix.data]
    return [matrix.indptr, matrix.indices, matrix.data]


def _stamp(matrix: Any) -> Callable[[], bool]:
    """Both libraries rebind arrays in ordinary calls. SciPy also compacts them in place."""
    data, shape, arrays = matrix.data, matrix.shape, _arrays(matrix)
    if matrix.format in ("coo", "dia"):
        return lambda: all(map(is_, _arrays(matrix), arrays)) and matrix.shape == shape
    indices, indptr, on_gpu = matrix.indices, matrix.indptr, device_of(data) is not None
    count = None if on_gpu else indptr.item(-1)
    return lambda: (
        matrix.data is data
        and matrix.indices is indices
        and matrix.indptr is indptr
        and (on_gpu or indptr.item(-1) == count)
        and matrix.shape == shape
    )


def export(storage: Storage, package: Any) -> Any:
    """`package` is `scipy.sparse` for storage on the host, and `cupyx.scipy.sparse` on a GPU."""
    ndim, dtype = len(storage.shape), accumulator_type(storage.val.dtype)  # neither has halves
    if not ndim:
        raise ValueError("there is no sparse array without dimensions; use to_numpy()")
    if storage.device is not None and (ndim != 2 or dtype.kind in "iu"):
        raise TypeError(
            "CuPy's sparse arrays are matrices of bool, real or complex values, but this tensor "
            f'has shape {storage.shape} and type {dtype}; convert it to "dense" or to a float type'
        )
    names = _candidates(storage)
    for name in names:
        if same := in_layout(storage, as_format(name, ndim)):
            matrix = _build(package, name.partition("(")[0], same.astype(dtype))
            return matrix if shares_all(storage.arrays, _arrays(matrix)) else matrix.copy()
    return _build(package, names[0], convert(storage, as_format(names[0], ndim), dtype))


def _candidates(storage: Storage) -> list[str]:
    """The library's formats that the storage might be in, the one to convert to first."""
    format = storage.format
    if format.ndim != 2:
        return ["coo"]
    names = ["csr", "csc", "coo", *["dia"] * format.is_unique]
    blocks = {axis.whole: axis.divisor for axis in format.axes if isinstance(axis, Remainder)}
    whole = set(blocks) == set(format.dimensions) and not storage.type.overhanging
    if whole and storage.device is None:
        names.append(f"bsr{tuple(blocks[d] for d in format.dimensions)}")
    return names


def _build(package: Any, name: str, storage: Storage) -> Any:
    if storage.device is not None:  # CuPy hands its arrays to cuSPARSE as they are
        storage = storage.map(module_of(storage.val).ascontiguousarray)
    coordinates = [_as_indices(level["crd"]) for level in storage.indices if level]
    parts: tuple[Any, ...] = (tuple(coordinates),) if name == "coo" else (coordinates[0],)
    if name not in ("coo", "dia"):
        parts += (_as_indices(storage.indices[1]["pos"]),)
    # Older versions of CuPy have only the matrix classes.
    kind = getattr(package, f"{name}_array", None) or getattr(package, f"{name}_matrix")
    return kind((storage.val, *parts), shape=storage.shape)


def _as_indices(array: Array) -> Array:
    if array.dtype in (np.int32, np.int64):
        return array
    return array.astype(np.int64 if array.itemsize >= 4 else np.int32)
