"""Memory for large results, taken from those that have been freed.

The system clears each fresh page at its first use, which takes longer than most kernels spend on
it, and `malloc` returns large blocks to the system at once.
"""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ust.formats.dtypes import Array, DType

from . import kept

LEAST = 2**22  # bytes, below which `malloc` reuses memory by itself
_MOST_IDLE, _MOST_BLOCKS = 2**30, 8
_HUGE_PAGE = 2**21
_SURRENDERED = 2**25  # while an idle block of this size waits, the system may take its pages back

# The newest is last. A block may come back at any moment, so each use of this is one atomic call.
_idle: deque[mmap.mmap] = deque(maxlen=_MOST_BLOCKS)
kept.on_forget.append(_idle.clear)


def empty(shape: int | tuple[int, ...], dtype: DType) -> Array:
    """As `numpy.empty`. A large array starts at a page."""
    count = shape if type(shape) is int else math.prod(shape)  # type: ignore[arg-type]
    if not LEAST <= (nbytes := count * dtype.itemsize) <= _MOST_IDLE:
        return np.empty(shape, dtype)
    block = _block(_size_class(nbytes))
    whole = np.ndarray(count, dtype, block)  # every view of it, and every export, keeps it alive
    weakref.finalize(whole, _take_back, block).atexit = False
    return whole.reshape(shape)


def empty_of(module: Any) -> Callable[[Any, DType], Array]:
    """For NumPy, or for CuPy, which has a pool of its own."""
    return empty if module is np else module.empty


def copy(array: Array, dtype: DType | None = None) -> Array:
    """As `array.astype`."""
    dtype = dtype or array.dtype
    if array.nbytes < LEAST or type(array) is not np.ndarray or not array.flags.c_contiguous:
        return array.astype(dtype)
    np.copyto(result := empty(array.shape, dtype), array, "unsafe")
    return result


def _size_class(nbytes: int) -> int:
    step = max(1 << nbytes.bit_length() - 3, _HUGE_PAGE)
    return -(-nbytes // step) * step


def _block(nbytes: int) -> mmap.mmap:
    for block in reversed(_idle.copy()):
        if len(block) == nbytes:
            with suppress(ValueError):  # another thread was first
                _idle.remove(block)
                return block
    try:
        block = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and not always
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _take_back(block: mmap.mmap) -> None:
    with suppress(OSError, IndexError):
        if len(block) >= _SURRENDERED:
            block.madvise(mmap.MADV_FREE)
        _idle.append(block)
        while sum(map(len, _idle.copy())) > _MOST_IDLE:
            _idle.popleft()
