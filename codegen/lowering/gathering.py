"""Terms that arrive out of order along a sparse result's last index, and meet in a workspace."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from ust.formats.dtypes import BOOL, INT64, DType

from ..expression import Assignment, Expression, Reduce
from ..kernel.algebra import cast, constant
from ..kernel.builder import KernelBuilder
from ..kernel.nodes import TRUE, ZERO, Expr, Var
from ..schedule import Loop, Schedule
from .loops import Nest, Points
from .marks import LISTED, Marks, Private
from .merging import Segment, coordinate_at
from .points import Point
from .sums import accumulated
from .values import Total, Values


class Appender(Protocol):
    builder: KernelBuilder
    assignment: Assignment
    schedule: Schedule
    nest: Nest
    cursor: Var
    limit: Expr

    def joining(self, expression: Expression) -> Nest: ...

    def unless_hopeless(self) -> AbstractContextManager[None]: ...

    def append(self, values: Values, fits: Expr | None = None) -> None: ...


class Gatherer:
    def __init__(self, appender: Appender) -> None:
        self.appender, self.builder, self.schedule = appender, appender.builder, appender.schedule
        self.reduction: Reduce
        self.dtype: DType
        ((self.reduction, self.dtype),) = appender.assignment.reductions.items()
        self.terms, self.axis = appender.joining(self.reduction.value), self.schedule.loops[-1].axis
        self.identity = constant(self.reduction.reducer.identity.value, self.dtype)
        self.sums = Private(self.builder, "sums", self.dtype)

    def fill(self, loops: Sequence[Loop], parent: Point) -> None:
        depth = next(n for n, loop in enumerate(loops) if loop.axis in self.reduction.indices)
        nest = self.appender.nest
        for (point,) in nest.walk(loops[:depth], [parent]):
            with self.appender.unless_hopeless(), self.builder.when(nest.may_hold(point)):
                (self._by_mask if self.schedule.drain else self._by_marks)(loops[depth:], point)

    def _terms(self, loops: Sequence[Loop], point: Point) -> Iterator[tuple[Expr, Values]]:
        return self._present(self.terms.walk(loops, [point]))

    def _present(self, visits: Iterator[Points]) -> Iterator[tuple[Expr, Values]]:
        for (inner,) in visits:
            values = self.terms.at(inner)
            with self.builder.when(values.present(self.reduction.value)):
                yield inner.coordinates[self.axis], values

    def _add(self, at: Expr, values: Values) -> None:
        self.sums[at] = accumulated(values, self.reduction, self.sums[at], self.schedule.fused)

    def _by_marks(self, loops: Sequence[Loop], point: Point) -> None:
        builder, appender = self.builder, self.appender
        has_room = builder.let("has_room", appender.cursor < appender.limit)
        with builder.when(has_room):
            swept = self.terms.window(self.axis)[1] if self.schedule.sweeps else None
            marks = Marks(builder, self.schedule.workspace, swept)
            for at, values in self._terms(loops, point):
                self._add(at, values)
                marks.add(at)
            count = marks.drain()
            fits = builder.let("fits", appender.cursor + count <= appender.limit)
            with builder.when(fits):
                for n in builder.count("n", ZERO, count):
                    here = appender.nest.bind(point, Point({self.axis: marks[n]}))
                    totals = {self.reduction: Total(self.sums[marks[n]])}
                    self.sums[marks[n]] = self.identity
                    appender.append(appender.nest.at(here, totals), TRUE)
            with builder.when(fits ^ TRUE):
                for n in builder.count("n", ZERO, count):
                    self.sums[marks[n]] = self.identity
                builder.assign(appender.cursor, appender.cursor + count)
        with builder.when(has_room ^ TRUE):
            self._count(loops, point)

    def _count(self, loops: Sequence[Loop], point: Point) -> None:
        """A coordinate is new unless it bears this parent's stamp, which element -1 keeps."""
        builder, cursor = self.builder, self.appender.cursor
        stamps, last = Private(builder, "stamps", LISTED), constant(-1)
        stamp = builder.let("stamp", stamps[last] + 1)
        stamps[last] = stamp
        for at, _ in self._terms(loops, point):
            builder.assign(cursor, cursor + cast(stamps[at].differs(stamp), INT64))
            stamps[at] = stamp

    def _by_mask(self, loops: Sequence[Loop], point: Point) -> None:
        """Only the mask's coordinates are cleared and read, so no term has to look for them."""
        assert self.schedule.drain is not None
        nest, drain = self.appender.nest, [self.schedule.drain]
        flags = Private(self.builder, "flags0", BOOL)
        wanted = self.builder.variable("wanted", 0)
        for (here,) in nest.walk(drain, [point]):
            at = here.coordinates[self.axis]
            self.sums[at], flags[at] = self.identity, 0
            self.builder.assign(wanted, 1)
        with self.builder.when(wanted.differs(0)):
            for at, values in self._present(self._near_mask(loops, point)):
                self._add(at, values)
                flags[at] = 1
        for (here,) in nest.walk(drain, [point]):
            at = here.coordinates[self.axis]
            self.appender.append(nest.at(here, {self.reduction: Total(self.sums[at], flags[at])}))

    def _near_mask(self, loops: Sequence[Loop], point: Point) -> Iterator[Points]:
        """At least the terms that the mask wants, whose segment is not empty.

        A segment of terms is passed over if it lies to one side of the mask's, and searched for
        the mask's coordinates if it is far longer. Either way each sum has the same order.
        """
        builder, nest, drain = self.builder, self.appender.nest, self.schedule.drain
        if not (self.schedule.lopsided and drain):
            yield from self.terms.walk(loops, [point])
            return
        *above, last = loops
        (wanted,) = nest.segments(drain, [point])
        lowest, highest = _ends(wanted, point)
        longest = builder.let("longest", wanted.length * self.schedule.lopsided)
        for (outer,) in self.terms.walk(above, [point]):
            (own,) = self.terms.segments(last, [outer])
            with builder.when(own.length > 0):
                low, high = _ends(own, outer)
                overlaps = builder.let("overlaps", (low <= highest) & (lowest <= high))
                with builder.when(overlaps & (own.length <= longest)):
                    yield from self.terms.walk([last], [outer])
                with builder.when(overlaps & (own.length > longest)):
                    yield from nest.walk([drain], [outer])


def _ends(segment: Segment, point: Point) -> list[Expr]:
    places = segment.start, segment.stop - 1
    return [coordinate_at(segment, point.coordinates, place) for place in places]
