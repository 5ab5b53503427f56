"""GPU kernels around a library that takes a coded matrix with its zeros written out.

Such a library cannot tell a stored zero from an absent entry, which matters only against NaN or
infinity. So one kernel raises a flag if it finds those, and others run only if the flag is up.
"""

from collections.abc import Iterator
from functools import lru_cache

from ust.formats.dtypes import BOOL, FLOAT32, DType
from ust.formats.levels import Coded
from ust.formats.storage import StorageType

from ..kernel.algebra import cast, load, ramp, select, zero
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.check import check
from ..kernel.nodes import ZERO, Buffer, Expr, If, Kernel, Type
from .operands import Operand

_FLAG = Buffer("flag", BOOL, writable=True)


@lru_cache(maxsize=1024)
def lower_expansion(type: StorageType, size: int) -> Kernel:
    """Write `size` elements of `dense` for each parent of A's last level, and lower the flag."""
    builder, k, dtype = KernelBuilder(), len(type.format.levels) - 1, type.val.dtype
    source, level = Operand.whole(builder, "A", type), type.format.levels[k]
    assert isinstance(level, Coded)
    view = source.view(k, {})
    for parent in builder.count("parent", 0, view.parents, spread=1):
        run = builder.variable("run", zero(Type(dtype, size)))
        cursor = level.cursor(builder, view, parent, 1)
        for counter in builder.count("counter", cursor.start, cursor.stop):
            slot = cursor.visit(view, counter)
            value = builder.let("value", load(source.val, source.value_index(slot.position, {})))
            here = ramp(ZERO, size).equals(slot.coordinate) & slot.valid
            builder.assign(run, select(here, value, run))
        builder.store(Buffer("dense", dtype, writable=True), ramp(parent * size, size), run)
        with builder.when(parent.equals(0)):
            builder.store(_FLAG, ZERO, False)
    return builder.finish("expand")


@lru_cache(maxsize=16)
def lower_search(dtype: DType) -> Kernel:
    """Raise the flag if the matrix `source` holds NaN or infinity."""
    builder = KernelBuilder()
    for index in _elements(builder):
        value = builder.let("value", cast(load(Buffer("source", dtype), index), FLOAT32))
        with builder.when(cast(value - value, BOOL)):
            builder.store(_FLAG, ZERO, True)
    return builder.finish("search")


@lru_cache(maxsize=16)
def lower_copy(dtype: DType) -> Kernel:
    """Copy the matrix `source` to `target`, which has the same layout."""
    builder = KernelBuilder()
    for index in _elements(builder):
        value = load(Buffer("source", dtype), index)
        builder.store(Buffer("target", dtype, writable=True), index, value)
    return builder.finish("copy")


@lru_cache(maxsize=1024)
def if_flagged(kernel: Kernel) -> Kernel:
    flag = Buffer(_FLAG.name, BOOL)
    body = (If(load(flag, ZERO), kernel.body),)
    return check(Kernel(kernel.name, (flag, *kernel.parameters), body, kernel.group))


def _elements(builder: KernelBuilder) -> Iterator[Expr]:
    """Of a matrix with `lines` of `length` elements, which start `leading` apart."""
    for line in builder.count("line", 0, parameter("lines"), spread=2):
        for along in builder.count("along", 0, parameter("length"), spread=1):
            yield line * parameter("leading") + along
