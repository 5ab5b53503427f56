"""What operations ask of the library that a dense operand comes from, on that operand's device."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ust.formats.devices import Device
from ust.formats.dtypes import Array, DType


class Library(Protocol):
    device: Device
    row_major: bool  # whether users expect every result in C order

    def native(self, value: Any) -> Any:
        """`value` as an array that a kernel can read: itself, unless its bytes need translating."""

    def layout(self, native: Any) -> Hashable:
        """Equal for arrays that one bound program serves."""

    def memory(self, native: Any) -> Any:
        """What a program takes for this array: an address, or a NumPy array as it is."""

    def array(self, native: Any) -> Array:
        """The same memory as a NumPy or CuPy array, for as long as `native` is left as it is."""

    def adopt(self, array: Array) -> Any:
        """A NumPy or CuPy array as one of this library's."""

    def allocator(self, layout: Array) -> Callable[[], Any]:
        """A function that makes uninitialised arrays with this shape, type and strides."""

    def promote(self, left: DType, right: DType | complex) -> DType:
        """The type of a product, with an array or with a Python number."""

    def writable(self, out: Any) -> bool:
        """Whether a kernel can write straight into `out`. Raises if nothing may write to it."""

    def written(self, out: Any) -> None:
        """Note that a kernel has written to `out`."""

    def copy(self, value: Any) -> Any: ...

    def stream(self) -> Any:
        """On a GPU, the library's current stream, as one of CuPy's."""

    def working(self) -> AbstractContextManager[object]:
        """Inside, work goes to this library's threads, or to its device and stream."""

    def on(self, device: Device) -> "Library":
        """The library that a tensor of this one belongs to after it has moved."""
