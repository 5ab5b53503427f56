"""A sparse result whose pattern the loops discover, built in its own order.

The result is flat: dense levels, one run of sparse ones, then dense ones. A task appends while it
has room, and from then on only counts. So one kernel serves a first pass into scratch memory, a
count, and a second pass for the tasks that ran out of room.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from ust.formats.dtypes import INT64
from ust.formats.inverse import closure
from ust.formats.storage import StorageType

from ..expression import Access, Assignment, Expression, accesses
from ..kernel.algebra import broadcast, cast, lane_count, load
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import THREAD, TRUE, Buffer, Expr, Kernel
from ..schedule import Loop, Schedule
from .gathering import Gatherer
from .loops import Nest
from .operands import Operand, Typing, operands_of
from .points import Point
from .sums import reduce_over
from .values import Values

TASK = parameter("task")
WINDOWS = Buffer("windows", INT64)  # the first loop's start and stop, for each task
# Where the next entry goes and where the room ends: a row for each thread, or for each task.
ROOM = Buffer("room", INT64, writable=True)
LOG = Buffer("log", INT64, writable=True)  # for each task: its start, its end, and its room's end
ROOM_WORDS, LOG_WORDS = 16, 3  # threads' rows are on cache lines of their own


@dataclass(frozen=True)
class Appending:
    assignment: Assignment
    typing: Typing
    schedule: Schedule
    result: StorageType
    prunes: bool = False
    coordinates: tuple[Expression, ...] = ()  # for each of the result's dimensions, if they move

    @property
    def operands(self) -> list[Access]:
        parts = (self.assignment.value, *self.coordinates)
        return list(dict.fromkeys(access for part in parts for access in accesses(part)))

    @property
    def dense_levels(self) -> int:
        """How many lead the result's format."""
        return self.result.format.run(self.result.format.tail - 1).start


@lru_cache(maxsize=1024)
def lower_appending(appending: Appending, has_threads: bool) -> Kernel:
    builder = KernelBuilder()
    row = TASK * parameter("room_by_task")
    if has_threads:
        row += THREAD * parameter("room_by_thread")
    _Appender(builder, appending, builder.let("row", row)).emit()
    return builder.finish("append")


class _Appender:
    def __init__(self, builder: KernelBuilder, appending: Appending, row: Expr) -> None:
        self.builder, self.appending, self.row = builder, appending, row
        self.assignment, self.schedule = appending.assignment, appending.schedule
        self.operands = operands_of(builder, appending.operands, appending.typing)
        self.output = Operand(builder, self.assignment.output, appending.result, writable=True)
        self.start, self.limit = (builder.let("room", load(ROOM, row + n)) for n in range(2))
        self.cursor = builder.variable("cursor", self.start)
        self.window = [builder.let("window", load(WINDOWS, TASK * 2 + n)) for n in range(2)]
        self.nest = self.joining(self.assignment.value)

    def joining(self, expression: Expression) -> Nest:
        nest = Nest.joining(self.builder, self.schedule, self.operands, expression)
        nest.confine(self.schedule.loops[0].axis, *self.window)
        return nest

    def emit(self) -> None:
        builder, loops, depth = self.builder, self.schedule.loops, self.appending.dense_levels
        fill = Gatherer(self).fill if self.schedule.workspace else self._in_order
        for (point,) in self.nest.walk(loops[:depth], skips=False):
            fill(loops[depth:], point)
            self._close(point)
        builder.store(ROOM, self.row, self.cursor)
        for n, word in enumerate((self.start, self.cursor, self.limit)):
            builder.store(LOG, TASK * LOG_WORDS + n, word)

    def _close(self, point: Point) -> None:
        if depth := self.appending.dense_levels:
            parent = point.span(self.output, depth - 1).start
            self.output.format.levels[depth].close(self.output.view(depth, {}), parent, self.cursor)

    @contextmanager
    def unless_hopeless(self) -> Iterator[None]:
        """A count that has passed what memory holds need not go on."""
        with self.builder.when(self.cursor < parameter("most_entries")):
            yield

    def _in_order(self, loops: Sequence[Loop], parent: Point) -> None:
        output, reductions = self.output, self.assignment.reductions
        deciding = set(output.axes[: output.format.tail])
        if self.appending.coordinates:
            deciding = set(self.assignment.value.free)
        depth = next(
            n
            for n in range(len(loops) + 1)
            if closure([*parent.coordinates, *(loop.axis for loop in loops[:n])]) >= deciding
        )
        *above, last = loops[:depth]
        for outer in self.nest.walk(above, [parent]):
            with self.unless_hopeless():
                for points in self.nest.walk([last], outer):
                    if output.format.tail < len(output.axes):
                        self._append_block(loops[depth:], *points)
                        continue
                    inner = loops[depth:]
                    (totals,) = reduce_over(self.nest, inner, points, reductions, None, True)
                    self.append(self.nest.at(points[0], totals))

    def append(self, values: Values, fits: Expr | None = None) -> None:
        """One entry is stored even if it is absent, but then not stepped past. Lanes are packed."""
        present = self.nest.may_hold(values.point, values.totals)
        if self.appending.prunes:
            present = values.present(self.assignment.value)
        builder, lanes = self.builder, values.point.lanes
        position = builder.let("position", self.cursor)
        if lanes > 1:
            present = builder.let("present", broadcast(present & values.point.mask, lanes))
            end = builder.let("end", position + lane_count(present))
            with builder.when(end <= self.limit):
                self._store(values, builder.packed(position, present), present)
        else:
            end = position + cast(present, INT64)
            self._store(values, position, fits or builder.let("fits", position < self.limit))
        builder.assign(self.cursor, end)

    def _store(self, values: Values, position: Expr, mask: Expr) -> None:
        self._place(values, position, mask)
        read = values.if_present if self.appending.prunes else values.value
        value = read(self.assignment.value, self.assignment.dtype)
        self.builder.store(self.output.val, position, value, mask)

    def _append_block(self, loops: Sequence[Loop], point: Point) -> None:
        builder, output, value = self.builder, self.output, self.assignment.value
        with builder.when(self.nest.may_hold(point)):
            position = builder.let("position", self.cursor)
            with builder.when(position < self.limit):
                self._place(self.nest.at(point), position, TRUE)
                block = output.block
                for offset in builder.count("offset", 0, block if output.overhanging else 0):
                    builder.store(output.val, position * block + offset, 0)
                for inner in self.nest.walk(loops, [point], skips=False):
                    for each in inner:
                        result = self.nest.at(each).value(value, self.assignment.dtype)
                        index = output.value_index(position, each.coordinates)
                        builder.store(output.val, index, result, each.mask)
            builder.assign(self.cursor, position + 1)

    def _place(self, values: Values, position: Expr, fits: Expr) -> None:
        output, coordinates = self.output, values.point.coordinates
        if moved := self.appending.coordinates:
            coordinates = {d: values.value(each, INT64) for d, each in zip(output.indices, moved)}
        for k in output.format.run(output.format.tail - 1):
            coordinate = output.axes[k].at(coordinates)
            output.format.levels[k].append(output.view(k, {}, fits), position, coordinate)
