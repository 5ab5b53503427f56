"""Around the kernel that appends: setting up a thread's memory, and collecting what tasks wrote."""

from functools import lru_cache

from ust.formats.dtypes import DType
from ust.formats.storage import StorageType

from ..kernel.algebra import constant, load, ramp
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import ZERO, Buffer, Expr, Kernel
from .appending import LOG, LOG_WORDS, TASK, WINDOWS
from .operands import Operand

STAGED, RESULT = "staged", "out"
_VECTOR_BYTES = 64


@lru_cache(maxsize=64)
def lower_fill(dtype: DType, value: complex) -> Kernel:
    """Set `length` elements of `target`, rounded up to whole vectors."""
    builder, lanes = KernelBuilder(), _VECTOR_BYTES // dtype.itemsize
    target = Buffer("target", dtype, writable=True)
    for at in builder.count("at", 0, parameter("length"), lanes):
        builder.store(target, ramp(at, lanes), constant(value, dtype))
    return builder.finish("fill")


@lru_cache(maxsize=1024)
def lower_collection(type: StorageType) -> Kernel:
    """Each task that had room moves its entries to their place, after those of the tasks before."""
    builder, format = KernelBuilder(), type.format
    staged = Operand.whole(builder, STAGED, type)
    result = Operand.whole(builder, RESULT, type, writable=True)
    start, end, limit = (builder.let("log", load(LOG, TASK * LOG_WORDS + n)) for n in range(3))
    offset = builder.variable("offset", 0)
    for row in builder.count("row", 0, TASK * LOG_WORDS, LOG_WORDS):
        builder.assign(offset, offset + load(LOG, row + 1) - load(LOG, row))
    run, place = format.run(format.tail - 1), builder.let("place", offset)
    with builder.when(end <= limit):
        for k in run:
            source, target = (each.view(k, {}).crd.buffer for each in (staged, result))
            _move(builder, source, start, target, place, end - start)
        block = result.block
        _move(builder, staged.val, start * block, result.val, place * block, (end - start) * block)
        if run.start:
            level, view = format.levels[run.start], result.view(run.start, {})
            origin, below = result.bounds(0)[0], result.volume(range(1, run.start))
            first, stop = ((load(WINDOWS, TASK * 2 + n) - origin) * below for n in range(2))
            for parent in builder.count("parent", first, stop):
                level.close(view, parent, level.first(view, parent + 1) + (place - start))
    return builder.finish("collect")


def _move(
    builder: KernelBuilder, source: Buffer, start: Expr, target: Buffer, place: Expr, count: Expr
) -> None:
    """LLVM makes a call to `memcpy` of this."""
    for n in builder.count("n", ZERO, count):
        builder.store(target, place + n, load(source, start + n))
