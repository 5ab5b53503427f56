"""Allocation: aligned for vectors, and refused at once when it cannot fit."""

import ctypes
import math
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ust.formats.dtypes import Array, DType
from ust.formats.storage import Storage

from . import recycling

ALIGNMENT = 64
BYTE = np.dtype(np.uint8)
# Pages are granted lazily, so a larger request would not fail: the process would be killed later.
PHYSICAL = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_ALIASING = 2048  # bytes between rows
_KEPT_SCRATCH = 64 * 2**20

_local = threading.local()


def refusal(nbytes: int, what: str, remedy: str) -> MemoryError:
    return MemoryError(
        f"{what} would take {nbytes / 2**30:,.1f} GiB, "
        f"and this machine has {PHYSICAL / 2**30:,.1f}; {remedy}"
    )


def check_dense(shape: Sequence[int], dtype: DType) -> None:
    if (nbytes := math.prod(shape) * dtype.itemsize) > PHYSICAL:
        what = f"a dense result of shape {tuple(shape)}"
        raise refusal(nbytes, what, "compute a part at a time, or ask for a sparse format")


def layout(shape: Sequence[int], dtype: DType, order: Sequence[int], pad: int = 1) -> Array:
    """The shape and strides of an array whose axes vary in `order`, slowest first. It has no data.

    Its fastest axis is padded to a multiple of `pad` elements.
    """
    strides, stride = [0] * len(shape), dtype.itemsize
    for axis in reversed(order):
        strides[axis] = stride
        stride *= -(-shape[axis] // pad) * pad if axis == order[-1] else shape[axis]
    return without_data(shape, dtype, strides)


def padded_layout(shape: Sequence[int], dtype: DType, order: Sequence[int], lanes: int) -> Array:
    """No vector straddles two rows, and the rows do not all fall in a few sets of a cache."""
    row = shape[order[-1]] if order else 1
    pad = min(lanes, 1 << (row - 1).bit_length())
    if lanes > 1 and len(shape) > 1 and row and not row * dtype.itemsize % _ALIASING:
        pad = row + ALIGNMENT // dtype.itemsize
    return layout(shape, dtype, order, pad)


def layout_of(array: Array) -> Array:
    """What a program needs to know of an array, without keeping its memory alive."""
    return without_data(array.shape, array.dtype, array.strides)


def without_values(storage: Storage) -> Storage:
    """For a program that is given the values in each call."""
    bare = replace(storage, val=layout_of(storage.val))
    known = {name: vars(storage)[name] for name in ("longest_segment",) if name in vars(storage)}
    vars(bare).update(known, device=storage.device)
    return bare


def without_data(shape: Sequence[int], dtype: DType, strides: Sequence[int]) -> Array:
    return as_strided(np.empty(1, f"V{dtype.itemsize}"), shape, strides).view(dtype)


def span(array: Array) -> int:
    """The bytes that a layout covers, rounded up to keep the next one aligned."""
    covered = max(map(math.prod, zip(array.shape, array.strides)), default=array.itemsize)
    return (covered // ALIGNMENT + 1) * ALIGNMENT


def aligned(
    shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None, nbytes: int
) -> Array:
    """NumPy aligns to 16 bytes, which makes every full-width vector straddle two cache lines."""
    raw = recycling.empty(nbytes + ALIGNMENT, BYTE)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % ALIGNMENT  # type: ignore[arg-type]
    return np.ndarray(shape, dtype, raw, offset, strides)


def address(memory: Any) -> int:
    """Of a NumPy or CuPy array; an address is its own."""
    if isinstance(memory, int):
        return memory
    return memory.ctypes.data if isinstance(memory, np.ndarray) else memory.data.ptr


def argument(array: Any) -> Any:
    """What a launch on a GPU takes: an address, or the number that an array on the host holds."""
    return array[()] if isinstance(array, np.ndarray) else array.data.ptr


def reach(array: Array, start: int = 0) -> range:
    """The bytes that an array covers, if its first element is at `start`."""
    moves = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    low, high = sum(min(move, 0) for move in moves), sum(max(move, 0) for move in moves)
    return range(start + low, start + high + array.itemsize) if array.size else range(0)


def scratch(nbytes: int) -> Array:
    """Memory for the length of one call. Each thread keeps some, since fresh pages are slow."""
    kept = getattr(_local, "scratch", None)
    if kept is None or len(kept) < nbytes:
        kept = aligned((nbytes,), BYTE, None, nbytes)
        if nbytes <= _KEPT_SCRATCH:
            _local.scratch = kept
    return kept
