"""Scheduled loops over the levels of sparse operands and over dense indices.

A loop is a Python generator. It emits its head, yields the points for which the caller should write
a body, and closes itself when resumed. An unrolled loop yields several points, and the loops inside
it serve them all at once, which is how a tile of the output stays in registers.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias, TypeVar

from ust.formats.axes import Axis, Remainder
from ust.formats.dtypes import BOOL, DType
from ust.formats.inverse import Form, invert
from ust.formats.levels import Coded

from ..expression import Access, Apply, Expression, Literal, Reduce
from ..kernel.algebra import apply, cast, constant, lane, load, ramp
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import ONE, TRUE, ZERO, Expr, Ramp
from ..schedule import Loop, Schedule, ScheduleError
from .merging import Segment, union
from .operands import Operand, identifier, slice_names, window_names
from .points import Point, Span
from .steps import steps

Points: TypeAlias = list[Point]
T = TypeVar("T")


class Nest:
    """The loops of one kernel. They visit the union of the entries of `drivers`.

    The drivers have the same levels over the same axes. Every other operand is dense.
    """

    def __init__(
        self,
        builder: KernelBuilder,
        schedule: Schedule,
        drivers: Sequence[Operand],
        operands: Mapping[Access, Operand],
    ) -> None:
        self.builder, self.schedule = builder, schedule
        self.drivers, self.operands = drivers, operands
        self.axes = drivers[0].axes if drivers else ()
        # Loops may run along other axes than the levels do: a diagonal's rows, say.
        indices = drivers[0].indices if drivers else ()
        looped = (loop.axis for loop in schedule.loops if loop.axis.dimensions <= set(indices))
        inverse = invert(indices, tuple(looped))
        clipped = set(schedule.windows).union(*(driver.overhanging for driver in drivers))
        # A level that no loop runs along has a coordinate that follows, and may not exist.
        clipped.update(axis for axis in self.axes if inverse.derived.get(axis, 1) is None)
        self.forms, self.clipped = (
            inverse.forms,
            [axis for axis in inverse.forms if axis in clipped],
        )
        self.computed: dict[str, Expr] = {}  # bounds that the kernel finds for itself

    def walk(self, loops: Sequence[Loop], points: Points | None = None) -> Iterator[Points]:
        points = points or [Point()]
        if not loops:
            yield points
            return
        for inner in self._loop(loops[0], points):
            for point in inner:
                self._load_early(point)
            yield from self.walk(loops[1:], inner)

    def evaluate(
        self, expression: Expression, point: Point, dtype: DType, total: Expr = ZERO
    ) -> Expr:
        """`total` is the value of the expression's sum."""
        match expression:
            case Access():
                return cast(point.value(self.operands[expression]), dtype)
            case Literal(value):
                return constant(value, dtype)
            case Apply(operator, operands):
                values = (self.evaluate(each, point, dtype, total) for each in operands)
                return apply(operator, *values)
            case Reduce():
                return total
        raise TypeError(expression)

    def bounds(self, names: tuple[str, str]) -> tuple[Expr, Expr]:
        start, stop = (self.computed.get(name, parameter(name)) for name in names)
        return start, stop

    def window(self, axis: Axis) -> tuple[Expr, Expr]:
        start, stop = self.bounds(window_names(axis))
        if isinstance(axis, Remainder) and axis not in self.schedule.windows:
            start, stop = ZERO, constant(axis.divisor)
        if axis in self.axes and self.drivers[0].format.stretches(k := self.axes.index(axis)):
            origin, size = self.drivers[0].bounds(k)
            stop = stop.min(origin + size)
        return start, stop

    def _load_early(self, point: Point) -> None:
        for operand in self.operands.values():
            if not operand.writable:
                with suppress(KeyError):  # its place depends on a loop further in
                    point.value(operand)

    def _loop(self, loop: Loop, points: Points) -> Iterator[Points]:
        k = self.axes.index(loop.axis) if loop.axis in self.axes else None
        if loop.interleaved:
            return self._interleaved(loop, points)
        if k is None or (level := self.drivers[0].format.levels[k]).full:
            return self._counted(loop, points)
        if isinstance(level, Coded):
            return self._decoded(loop, points, level, k)
        segments = [self._segment(loop, points, driver, k) for driver in self.drivers]
        if loop.lookahead or len(segments) > 1:
            return self._merged(loop, points, segments)
        return self._stored(loop, points, segments[0])

    def _segment(self, loop: Loop, points: Points, driver: Operand, k: int) -> Segment:
        try:
            start, stop = _shared(loop, [point.children(driver, k) for point in points])
        except KeyError:
            raise ScheduleError(f"`{loop}` comes before the loops of the levels above") from None
        if loop.sliced:
            first, last = self.bounds(slice_names(driver.name, k))
            start, stop = start.max(first), stop.min(last)
        return Segment(driver, k, start, stop)

    def _counted(self, loop: Loop, points: Points) -> Iterator[Points]:
        """A loop over every coordinate of an axis, with bounds that keep it inside the tensor."""
        start, stop = self.window(loop.axis)
        for axis in self._completed(loop.axis, points[0]):
            if axis != loop.axis:
                form = self.forms[axis]
                rest = _shared(loop, [_rest(form, loop.axis, point) for point in points])
                low, high = _solve(form[loop.axis], rest, *self.window(axis))
                start, stop = start.max(low), stop.min(high)
        for copies in steps(self.builder, loop, start, stop):
            yield [
                self._bind(point, Point({loop.axis: coordinate}, mask=mask, copies=(copy,)))
                for point in points
                for copy, (coordinate, mask) in enumerate(copies)
            ]

    def _stored(self, loop: Loop, points: Points, segment: Segment) -> Iterator[Points]:
        """A loop over the positions of a sparse level. Its copies follow one another."""
        driver, k, start, stop = segment
        level = driver.format.levels[k]
        outer = points[0]
        single = not level.branches and outer.span(driver, k - 1).length == ONE and not loop.sliced
        self._prefetch(loop, driver, k, outer, start)
        for copies in iter([[(start, TRUE)]]) if single else steps(self.builder, loop, start, stop):
            first, values = copies[0][0], None
            if len(copies) * first.type.lanes > 1:  # the tail is near what has been asked for
                self._prefetch(
                    loop, driver, k, outer, first.base if isinstance(first, Ramp) else first
                )
            if loop.preloads and len(copies) > 1:
                index = driver.value_index(ramp(first, len(copies)), outer.coordinates)
                values = self.builder.let("values", load(driver.val, index))
            for copy, (position, mask) in enumerate(copies):
                view = driver.view(k, outer.coordinates, outer.mask & mask)
                here = Point(
                    {loop.axis: level.coordinate(view, position)},
                    {(driver.name, k): Span(position)},
                    {driver.name: lane(values, copy)} if values else {},
                    mask,
                    (copy,),
                )
                yield from self._guarded(loop, points, here)

    def _decoded(self, loop: Loop, points: Points, level: Coded, k: int) -> Iterator[Points]:
        """A loop that follows a coded level's cursor."""
        (driver,), builder, outer = self.drivers, self.builder, points[0]
        parent = _shared(loop, [point.span(driver, k - 1).start for point in points])
        lanes = max(step.lanes for step in loop.steps)
        for cursor in outer.cursors or [level.cursor(builder, driver.view(k, {}), parent, lanes)]:
            for copies in steps(builder, loop, constant(cursor.start), constant(cursor.stop)):
                for copy, (counter, mask) in enumerate(copies):
                    slot = cursor.visit(driver.view(k, {}, outer.mask & mask), counter)
                    spans = {(driver.name, k): Span(slot.position)}
                    here = Point({loop.axis: slot.coordinate}, spans, mask=mask, copies=(copy,))
                    yield from self._guarded(loop, points, here, constant(slot.valid, BOOL))

    def _interleaved(self, loop: Loop, points: Points) -> Iterator[Points]:
        """A vector loop over a dense root, in the order that the level below keeps it in."""
        (driver,), (outer,) = self.drivers, points
        level = driver.format.levels[1]
        assert isinstance(level, Coded)
        for ((places, mask),) in steps(self.builder, loop, *self.window(loop.axis)):
            parents, cursors = level.across(self.builder, driver.view(1, {}, mask), places)
            here = Point({loop.axis: parents}, mask=mask, copies=(0,))
            yield [replace(self._bind(outer, here), cursors=cursors)]

    def _prefetch(self, loop: Loop, driver: Operand, k: int, outer: Point, position: Expr) -> None:
        if loop.prefetch:
            ahead = position + loop.prefetch
            self.builder.prefetch(driver.val, driver.value_index(ahead, outer.coordinates))
            driver.view(k, outer.coordinates).crd.prefetch(ahead)

    def _merged(self, loop: Loop, points: Points, segments: list[Segment]) -> Iterator[Points]:
        for coordinate, spans in union(
            self.builder, segments, points[0].coordinates, loop.lookahead or 1
        ):
            places = {(each.operand.name, each.k): span for each, span in zip(segments, spans)}
            yield from self._guarded(
                loop, points, Point({loop.axis: coordinate}, places, copies=(0,))
            )

    def _guarded(
        self, loop: Loop, points: Points, here: Point, inside: Expr = TRUE
    ) -> Iterator[Points]:
        """Bind a stored coordinate, and skip it if it lies outside the tensor or the window."""
        inner = [self._bind(point, here) for point in points]
        for axis in self._completed(loop.axis, points[0]):
            value = _shared(loop, [point.coordinates[axis] for point in inner])
            start, stop = self.window(axis)
            inside &= (start <= value) & (value < stop)
        if inside.type.lanes > 1:
            yield [
                replace(point, mask=self.builder.let("mask", point.mask & inside))
                for point in inner
            ]
            return
        with self.builder.when(inside):
            yield inner

    def _bind(self, outer: Point, here: Point) -> Point:
        """`outer` with what one more loop has decided, and every coordinate that follows."""
        coordinates = {**outer.coordinates, **here.coordinates}
        for derived, form in self.forms.items():
            if derived not in coordinates and form.keys() <= coordinates.keys():
                value = sum((coordinates[level] * factor for level, factor in form.items()), ZERO)
                coordinates[derived] = self.builder.let(identifier(derived), value)
        return Point(
            coordinates,
            {**outer.spans, **here.spans},
            {**outer.values, **here.values},
            outer.mask & here.mask,
            outer.copies + here.copies,
        )

    def _completed(self, axis: Axis, point: Point) -> list[Axis]:
        """The clipped axes that a loop over `axis` is the last to decide."""
        return [
            each
            for each in self.clipped
            if self.forms[each].keys() - point.coordinates.keys() == {axis}
        ]


def _rest(form: Form, axis: Axis, point: Point) -> Expr:
    return sum(
        (point.coordinates[level] * factor for level, factor in form.items() if level != axis), ZERO
    )


def _solve(factor: int, rest: Expr, low: Expr, high: Expr) -> tuple[Expr, Expr]:
    """The interval of x in which `low <= factor * x + rest < high`."""
    if factor < 0:
        return _solve(-factor, 0 - rest, 1 - high, 1 - low)
    return (low - rest + (factor - 1)) // factor, (high - rest + (factor - 1)) // factor


def _shared(loop: Loop, values: Sequence[T]) -> T:
    if len(set(values)) > 1:
        raise ScheduleError(f"`{loop}` differs between the copies of an outer loop")
    return values[0]
