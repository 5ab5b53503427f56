"""NumPy arrays, and whatever NumPy can read."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from ust.formats.devices import Device
from ust.formats.dtypes import FLOAT16, FLOAT32, Array, DType, bfloat16, is_bfloat16, value_type
from ust.formats.storage import Storage
from ust.formats.validation import readable
from ust.planner import memory, recycling

from .library import Library
from .view import View, never

_WORTH_ALIGNING = 2**15  # bytes
_ANYWHERE = nullcontext()


class NumPy:
    device: Device = None
    row_major = False

    def native(self, value: Any) -> Array:
        if type(value) is not np.ndarray:
            if isinstance(value, np.ma.MaskedArray):
                raise TypeError("a masked array's mask would be ignored; pass `array.filled(0)`")
            foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
            array = np.from_dlpack(value) if foreign else np.asarray(value)
            if not array.ndim and array.dtype.kind in "OSU":
                raise TypeError(f"expected an array or a number, not {type(value).__name__}")
            return array
        return value

    def layout(self, native: Array) -> Hashable:
        return native.dtype, native.shape, native.strides

    def memory(self, native: Array) -> Any:
        return native

    array = adopt = memory

    def allocator(self, layout: Array) -> Callable[[], Array]:
        shape, dtype = layout.shape, layout.dtype
        if layout.nbytes >= _WORTH_ALIGNING and layout.ndim > 1:
            return partial(memory.aligned, shape, dtype, layout.strides, layout.nbytes)
        if layout.flags.c_contiguous:
            return partial(
                recycling.empty if layout.nbytes >= recycling.LEAST else np.empty, shape, dtype
            )
        return partial[Array](np.ndarray, shape, dtype, None, 0, layout.strides)

    def promote(self, left: DType, right: DType | complex) -> DType:
        if not (is_bfloat16(left) or is_bfloat16(right)) or left == right:
            return np.result_type(left, right)
        # NumPy has no rules for bfloat16, so it follows those of float16.
        if FLOAT16 in (left, right):
            return FLOAT32
        promoted = np.result_type(
            *(FLOAT16 if is_bfloat16(each) else each for each in (left, right))
        )
        return bfloat16() if promoted == FLOAT16 else promoted

    def writable(self, out: Any) -> bool:
        if not isinstance(out, np.ndarray):
            raise TypeError(
                f"out must be a dense NumPy, CuPy or torch array, not {type(out).__name__}"
            )
        if not self.native(out).flags.writeable:
            raise ValueError("out is read-only")
        return readable(out) is out

    def written(self, out: Array) -> None:
        pass

    def copy(self, value: Array) -> Array:
        return np.array(value, value_type(value.dtype))

    def stream(self) -> Any:
        return None

    def working(self) -> AbstractContextManager[object]:
        return _ANYWHERE

    def on(self, device: Device) -> Library:
        from .cupy_arrays import library

        return NUMPY if device is None else library(device)


NUMPY = NumPy()


def view(array: Array, library: Library) -> View:
    """Of a NumPy or CuPy array."""
    value_type(array.dtype)
    values, layout = readable(array), library.layout(array)
    shared = values is array
    unchanged = (lambda: library.layout(array) == layout) if shared else never
    return View(
        Storage.dense(values[...]), library, unchanged, lambda: view(array, library), shared
    )
