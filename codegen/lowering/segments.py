"""Copying whole segments of a compressed level, whose lengths are known before they are read."""

from ust.formats.dtypes import INT64, DType

from ..kernel.algebra import cast, constant, load, ramp
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import TRUE, Buffer, Expr, Kernel

# How many segments there are, what is added to each coordinate, and how many entries they hold.
SIZES = Buffer("sizes", INT64, writable=True)
PARENTS = Buffer("parents", INT64)


def _segment(builder: KernelBuilder, parent: Expr, index: DType) -> list[Expr]:
    pos = Buffer("pos", index)
    return [builder.let("pos", cast(load(pos, parent + n), INT64)) for n in range(2)]


def lower_places(index: DType) -> Kernel:
    """Where the segment of each listed parent starts, once they follow one another."""
    builder, places = KernelBuilder(), Buffer("places", index, writable=True)
    total = builder.variable("total", 0)
    builder.store(places, constant(0), total)
    for n in builder.count("n", 0, load(SIZES, constant(0))):
        start, stop = _segment(builder, builder.let("parent", load(PARENTS, n)), index)
        builder.assign(total, total + stop - start)
        builder.store(places, n + 1, total)
    builder.store(SIZES, constant(2), total)
    return builder.finish("places")


def lower_moves(index: DType, value: DType, lanes: int, listed: bool) -> Kernel:
    """Each segment goes to its place: those of the listed parents, or else all of them."""
    builder, task, tasks = KernelBuilder(), parameter("task"), parameter("tasks")
    count, shift = (builder.let("size", load(SIZES, constant(n))) for n in range(2))
    for n in builder.count("n", count * task // tasks, count * (task + 1) // tasks):
        parent = builder.let("parent", load(PARENTS, n)) if listed else n
        start, stop = _segment(builder, parent, index)
        distance = builder.let("distance", cast(load(Buffer("places", index), n), INT64) - start)
        for first in builder.count("position", start, stop, lanes):
            at = ramp(first, lanes)
            mask = builder.let("inside", at < stop) if lanes > 1 else TRUE
            moved = load(Buffer("crd", index), at, mask) + cast(shift, index)
            builder.store(Buffer("out_crd", index, writable=True), at + distance, moved, mask)
            values = load(Buffer("val", value), at, mask)
            builder.store(Buffer("out_val", value, writable=True), at + distance, values, mask)
    return builder.finish("moves")
