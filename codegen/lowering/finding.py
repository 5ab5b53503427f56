"""Where a sorted level holds a coordinate that some other operand's loop has reached."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ust.formats.dtypes import INT64
from ust.formats.inverse import determined

from ..kernel.algebra import cast, load, select
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import THREAD, Buffer, Expr
from .merging import Segment, coordinate_at
from .operands import Coordinates, Operand
from .points import Point, Span

TABLE_ENTRY = np.dtype(np.uint32)


def looked_up(point: Point, operand: Operand, tables: Collection[tuple[str, int]]) -> Point:
    """The point with the operand's place in every level that its coordinates decide."""
    builder, outer = operand.builder, point.coordinates
    for k, level in enumerate(operand.format.levels[: operand.format.tail]):
        key, known = (operand.name, k), determined(operand.axes[k], outer)
        if known and (level.full or key in point.spans):
            continue
        if not known and (key not in tables or key in point.tabled):
            break
        segment = Segment(operand, k, *point.children(operand, k))
        if not known:
            Table(operand, k).fill(segment, outer)
            return replace(point, tabled=point.tabled | {key})
        at = operand.axes[k].at(outer)
        if key in point.tabled:
            span = Table(operand, k).find(segment, at, point.mask)
        else:
            span = search(builder, segment, outer, at)
        point = replace(point, spans={**point.spans, key: span})
    return point


def lower_bound(
    builder: KernelBuilder, segment: Segment, outer: Coordinates, coordinate: Expr
) -> Expr:
    """The first position whose coordinate is at least this one, by bisection."""
    low, high = builder.variable("low", segment.start), builder.variable("high", segment.stop)
    with builder.repeat_while(low < high):
        middle = builder.let("middle", low + high >> 1)
        before = builder.let("before", coordinate_at(segment, outer, middle) < coordinate)
        builder.assign(low, select(before, middle + 1, low))
        builder.assign(high, select(before, high, middle))
    return builder.let("bound", low)


def search(builder: KernelBuilder, segment: Segment, outer: Coordinates, coordinate: Expr) -> Span:
    start = lower_bound(builder, segment, outer, coordinate)
    if segment.operand.format.groups(segment.k):
        stop = lower_bound(builder, segment._replace(start=start), outer, coordinate + 1)
        return Span(start, builder.let("run", stop - start))
    there = coordinate_at(segment, outer, start, builder.let("inside", start < segment.stop))
    return Span(start, builder.let("present", cast(there.equals(coordinate), INT64)))


def table_name(operand: str, k: int) -> str:
    return f"{operand}_table{k}"


class Table:
    """A thread's array, by coordinate, of one past the position that last held it.

    It starts as zeros and is never cleared: what other parents left lies outside the segment.
    """

    def __init__(self, operand: Operand, k: int) -> None:
        name, self.builder = table_name(operand.name, k), operand.builder
        self.buffer = Buffer(name, TABLE_ENTRY, writable=True)
        self.origin = THREAD * parameter(f"{name}_stride") - operand.bounds(k)[0]

    def fill(self, segment: Segment, outer: Coordinates) -> None:
        for position in self.builder.count("position", segment.start, segment.stop):
            place = self.origin + coordinate_at(segment, outer, position)
            self.builder.store(self.buffer, place, position + 1)

    def find(self, segment: Segment, coordinate: Expr, mask: Expr) -> Span:
        stored = load(self.buffer, self.origin + coordinate, mask)
        end = self.builder.let("end", cast(stored, INT64))
        present = self.builder.let("present", (segment.start < end) & (end <= segment.stop))
        start = self.builder.let("position", select(present, end - 1, 0))
        return Span(start, self.builder.let("present", cast(present, INT64)))
