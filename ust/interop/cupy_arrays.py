"""CuPy's dense arrays."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from math import gcd
from typing import Any

from ust.codegen.cuda.launch import cupy, external_stream
from ust.formats.dtypes import Array, value_type

from .numpy_arrays import NumPy


class CuPy(NumPy):
    def __init__(self, device: int) -> None:
        self.device = device
        self._current_stream = cupy().cuda.get_current_stream

    def native(self, value: Any) -> Array:
        return value

    def memory(self, native: Any) -> int:
        return native.data.ptr

    def allocator(self, layout: Array) -> Callable[[], Array]:
        cuda, describe = cupy().cuda, partial(cupy().ndarray, layout.shape, layout.dtype)
        if layout.flags.c_contiguous:
            return describe
        return lambda: describe(cuda.alloc(layout.nbytes), layout.strides)

    def writable(self, out: Any) -> bool:
        return not gcd(*out.strides) % out.itemsize

    def copy(self, value: Array) -> Array:
        return value.astype(value_type(value.dtype))

    def stream(self) -> Any:
        return self._current_stream(self.device)

    def working(self) -> AbstractContextManager[object]:
        return cupy().cuda.Device(self.device)


library = cache(CuPy)


@cache
def borrowed_stream(device: int, pointer: int) -> Any:
    with cupy().cuda.Device(device):
        return external_stream(pointer)


@contextmanager
def on_stream(device: int, stream: Any) -> Iterator[None]:
    with cupy().cuda.Device(device), stream:
        yield
