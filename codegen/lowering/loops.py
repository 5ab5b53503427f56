"""Scheduled loops over the levels of sparse operands and over dense indices.

A loop is a Python generator. It emits its head, yields the points for which the caller should write
a body, and closes itself when resumed. An unrolled loop yields several points, and the loops inside
it serve them all at once, which is how a tile of the output stays in registers.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import product
from operator import and_
from typing import TypeAlias, TypeVar

from ust.formats.axes import Axis, Remainder
from ust.formats.dtypes import BOOL
from ust.formats.inverse import Form, invert
from ust.formats.levels import Coded

from ..expression import Access, Expression, Reduce, accesses
from ..kernel.algebra import constant, lane, load, ramp
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import FALSE, ONE, TRUE, ZERO, Buffer, Expr, Packed, Ramp
from ..schedule import Loop, Schedule, ScheduleError
from ..support import ordered, support
from .finding import looked_up, lower_bound
from .merging import Segment, union
from .operands import Operand, identifier, slice_names, window_names
from .points import Point, Span
from .steps import steps
from .values import Totals, Values
from .zipping import zipped

Points: TypeAlias = list[Point]
T = TypeVar("T")


class Nest:
    """The loops of one kernel.

    A loop visits the stored coordinates of the operands that it is `over`, or else of the `driver`.
    The `sought` operands are looked up, each level as soon as its coordinate is known.
    """

    def __init__(
        self,
        builder: KernelBuilder,
        schedule: Schedule,
        driver: Operand | None,
        operands: Mapping[Access, Operand],
        sought: Sequence[Operand] = (),
    ) -> None:
        self.builder, self.schedule, self.operands = builder, schedule, operands
        self.driver, self.sought = driver, sought
        self.needed: Expression | None = None  # if set, loops skip where it is absent
        first = driver or next(iter(sought), None)
        self.axes, indices = (first.axes, first.indices) if first else ((), ())
        blocked = [loop.axis.whole for loop in schedule.loops if isinstance(loop.axis, Remainder)]
        if not first:
            indices = tuple(dict.fromkeys(d for axis in blocked for d in axis.dimensions))
        # Loops may run along other axes than the levels do: a diagonal's rows, say.
        looped = (loop.axis for loop in schedule.loops if loop.axis.dimensions <= set(indices))
        inverse = invert(indices, tuple(looped))
        clipped = set(schedule.windows if driver else ()).union(
            first.overhanging if first else blocked
        )
        # A level that no loop runs along has a coordinate that follows, and may not exist.
        clipped.update(axis for axis in self.axes if inverse.derived.get(axis, 1) is None)
        self.forms = inverse.forms
        self.clipped = [axis for axis in inverse.forms if axis in clipped]
        self.computed: dict[str, Expr] = {}  # bounds that the kernel finds for itself

    @classmethod
    def joining(
        cls,
        builder: KernelBuilder,
        schedule: Schedule,
        operands: Mapping[Access, Operand],
        expression: Expression,
    ) -> "Nest":
        """Loops over where an expression is present. Its sparse operands are sorted and unique."""
        patterns = {operands[access].pattern for access in accesses(expression)}
        sought = [each for each in operands.values() if each.leads and each.name in patterns]
        nest = cls(builder, schedule, None, operands, sought)
        nest.needed = expression
        return nest

    def walk(
        self, loops: Sequence[Loop], points: Points | None = None, skips: bool = True
    ) -> Iterator[Points]:
        points = points or [self.bind(Point(), Point())]
        if not loops:
            yield points
            return
        with self.builder.when(self.may_hold(points[0]) if skips else TRUE):
            for inner in self._loop(loops[0], points):
                for point in inner:
                    self._load_early(point)
                if loops[0] == self.schedule.loops[-1]:
                    self._prefetch_dense(inner)
                yield from self.walk(loops[1:], inner, skips)

    def at(self, point: Point, totals: Totals | None = None) -> Values:
        return Values(self.builder, self.operands, point, totals or {})

    def may_hold(self, point: Point, totals: Totals | None = None) -> Expr:
        """Whether the patterns so far leave room for the expression to be present."""
        sparse = {each.name for each in self.operands.values() if not each.format.is_strided}

        def holds(source: Access | Reduce) -> Expr:
            if isinstance(source, Access):
                return point.holds(self.operands[source])
            return totals[source].found if totals else anywhere(source.value)

        def anywhere(expression: Expression) -> Expr:
            found = FALSE
            for sources in ordered(support(expression, sparse, every_reduction=True)):
                found |= reduce(and_, map(holds, sources), TRUE)
            return found

        return anywhere(self.needed) if self.needed else TRUE

    def confine(self, axis: Axis, start: Expr, stop: Expr) -> None:
        """Give an axis a window that the kernel has computed."""
        self.computed.update(zip(window_names(axis), (start, stop)))

    def bounds(self, names: tuple[str, str]) -> tuple[Expr, Expr]:
        start, stop = (self.computed.get(name, parameter(name)) for name in names)
        return start, stop

    def window(self, axis: Axis) -> tuple[Expr, Expr]:
        start, stop = self.bounds(window_names(axis))
        if isinstance(axis, Remainder) and axis not in self.schedule.windows:
            start, stop = ZERO, constant(axis.divisor)
        driver = self.driver
        if driver and axis in self.axes and driver.format.stretches(k := self.axes.index(axis)):
            origin, size = driver.bounds(k)
            stop = stop.min(origin + size)
        return start, stop

    def _load_early(self, point: Point) -> None:
        for operand in self.operands.values():
            if not operand.writable:
                with suppress(KeyError):  # its place depends on a loop further in
                    point.value(operand)

    def _loop(self, loop: Loop, points: Points) -> Iterator[Points]:
        if self.driver and loop.axis in self.axes:
            level = self.driver.format.levels[k := self.axes.index(loop.axis)]
            if loop.interleaved:
                return self._interleaved(loop, points, self.driver)
            if isinstance(level, Coded) and not level.full:
                return self._decoded(loop, points, self.driver, level, k)
        if not (segments := self.segments(loop, points)):
            return self._counted(loop, points)
        if loop.lookahead or len(segments) > 1:
            return self._merged(loop, points, segments)
        return self._stored(loop, points, segments[0])

    def segments(self, loop: Loop, points: Points) -> list[Segment]:
        """The stored positions that a loop visits: none if it counts through its axis."""
        leaders = [each for each in self.sought if each.name in loop.over]
        if self.driver and loop.axis in self.axes:
            level = self.driver.format.levels[self.axes.index(loop.axis)]
            leaders = [] if level.full else [self.driver]
        return [self._segment(loop, points, leader) for leader in leaders]

    def _segment(self, loop: Loop, points: Points, driver: Operand) -> Segment:
        k = driver.axes.index(loop.axis)
        try:
            start, stop = _shared(loop, [point.children(driver, k) for point in points])
        except KeyError:
            raise ScheduleError(f"`{loop}` comes before the loops of the levels above") from None
        if loop.sliced:
            first, last = self.bounds(slice_names(driver.name, k))
            start, stop = start.max(first), stop.min(last)
        segment = Segment(driver, k, start, stop)
        if loop.over and loop.axis in self.schedule.windows:
            outer, ends = points[0].coordinates, self.window(loop.axis)
            start, stop = (lower_bound(self.builder, segment, outer, end) for end in ends)
        return Segment(driver, k, start, stop)

    def _counted(self, loop: Loop, points: Points) -> Iterator[Points]:
        """A loop over every coordinate of an axis, with bounds that keep it inside the tensor."""
        start, stop = (ZERO, constant(loop.extent)) if loop.extent else self.window(loop.axis)
        for axis in self._completed(loop.axis, points[0]):
            if axis != loop.axis:
                form = self.forms[axis]
                rest = _shared(loop, [_rest(form, loop.axis, point) for point in points])
                low, high = _solve(form[loop.axis], rest, *self.window(axis))
                start, stop = start.max(low), stop.min(high)
        for copies in steps(self.builder, loop, start, stop):
            yield [
                self.bind(point, Point({loop.axis: coordinate}, mask=mask, copies=(copy,)))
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
                self._prefetch(loop, driver, k, outer, first)
            if loop.preloads and len(copies) > 1:
                index = driver.value_index(ramp(first, len(copies)), outer.coordinates)
                values = self.builder.let("values", load(driver.val, index))
            jammed: Points = []
            for copy, (position, mask) in enumerate(copies):
                view = driver.view(k, outer.coordinates, outer.mask & mask)
                here = Point(
                    {loop.axis: level.coordinate(view, position)},
                    {(driver.name, k): Span(position)},
                    {driver.name: lane(values, copy)} if values else {},
                    mask,
                    (copy,),
                )
                if not loop.jams:
                    yield from self._guarded(loop, points, here)
                elif self._completed(loop.axis, outer):
                    raise ScheduleError(f"`{loop}` has to test each coordinate, so it cannot jam")
                else:
                    jammed += (self.bind(point, here) for point in points)
            if jammed:
                yield jammed

    def _decoded(
        self, loop: Loop, points: Points, driver: Operand, level: Coded, k: int
    ) -> Iterator[Points]:
        """A loop that follows a coded level's cursor."""
        builder, outer = self.builder, points[0]
        parent = _shared(loop, [point.span(driver, k - 1).start for point in points])
        lanes = max(step.lanes for step in loop.steps)
        for cursor in outer.cursors or [level.cursor(builder, driver.view(k, {}), parent, lanes)]:
            for copies in steps(builder, loop, constant(cursor.start), constant(cursor.stop)):
                for copy, (counter, mask) in enumerate(copies):
                    slot = cursor.visit(driver.view(k, {}, outer.mask & mask), counter)
                    spans = {(driver.name, k): Span(slot.position)}
                    here = Point({loop.axis: slot.coordinate}, spans, mask=mask, copies=(copy,))
                    yield from self._guarded(loop, points, here, constant(slot.valid, BOOL))

    def _interleaved(self, loop: Loop, points: Points, driver: Operand) -> Iterator[Points]:
        """A vector loop over a dense root, in the order that the level below keeps it in."""
        (outer,) = points
        level = driver.format.levels[1]
        assert isinstance(level, Coded)
        for ((places, mask),) in steps(self.builder, loop, *self.window(loop.axis)):
            parents, cursors = level.across(self.builder, driver.view(1, {}, mask), places)
            here = Point({loop.axis: parents}, mask=mask, copies=(0,))
            yield [replace(self.bind(outer, here), cursors=cursors)]

    def _prefetch(self, loop: Loop, driver: Operand, k: int, outer: Point, position: Expr) -> None:
        if loop.prefetch:
            first = position.base if isinstance(position, Ramp | Packed) else position
            ahead = first + loop.prefetch
            self.builder.prefetch(driver.val, driver.value_index(ahead, outer.coordinates))
            driver.view(k, outer.coordinates).crd.prefetch(ahead)

    def _prefetch_dense(self, points: Points) -> None:
        """The vectors that the innermost loop will read, some iterations of a loop later."""
        wanted: dict[tuple[Buffer, Expr], None] = {}
        for loop, operand, point in product(self.schedule.loops, self.operands.values(), points):
            distance = loop.anticipates if self.axes else loop.prefetch
            is_read = operand.format.is_strided and not operand.writable
            if distance and is_read and loop.axis in operand.axes:
                ahead = {**point.coordinates, loop.axis: self._ahead(loop.axis, point, distance)}
                if isinstance(index := operand.value_index(ZERO, ahead), Ramp):
                    wanted[operand.val, index.base] = None
        for buffer, index in wanted:
            self.builder.prefetch(buffer, index)

    def _ahead(self, axis: Axis, point: Point, distance: int) -> Expr:
        """The coordinate so many iterations on. Stored ones run on into the next parent's."""
        driver = self.driver
        if driver and axis in self.axes:
            level = driver.format.levels[k := self.axes.index(axis)]
            if not (level.full or level.coded):
                count = driver.descend(ONE, range(driver.format.head, k + 1), point.coordinates)
                position = (point.span(driver, k).start + distance).min(count - 1)
                return level.coordinate(driver.view(k, point.coordinates), position)
        return point.coordinates[axis] + distance

    def _merged(self, loop: Loop, points: Points, segments: list[Segment]) -> Iterator[Points]:
        outer, lanes = points[0].coordinates, loop.steps[0].lanes
        if lanes > 1 and len(segments) > 1:
            visits = zipped(self.builder, segments, outer, lanes)
        else:
            visits = union(self.builder, segments, outer, loop.lookahead or 1)
        for coordinate, spans, mask in visits:
            places = {(each.operand.name, each.k): span for each, span in zip(segments, spans)}
            for each, span in zip(segments, spans):
                self._prefetch(loop, each.operand, each.k, points[0], span.start)
            here = Point({loop.axis: coordinate}, places, mask=mask, copies=(0,))
            yield from self._guarded(loop, points, here)

    def _guarded(
        self, loop: Loop, points: Points, here: Point, inside: Expr = TRUE
    ) -> Iterator[Points]:
        """Bind a stored coordinate, and skip it if it lies outside the tensor or the window."""
        inner = [self.bind(point, here) for point in points]
        for axis in self._completed(loop.axis, points[0]):
            value = _shared(loop, [point.coordinates[axis] for point in inner])
            start, stop = self.window(axis)
            inside &= (start <= value) & (value < stop)
        if inside.type.lanes > 1:
            masks = [self.builder.let("mask", point.mask & inside) for point in inner]
            yield [replace(point, mask=mask) for point, mask in zip(inner, masks)]
            return
        with self.builder.when(inside):
            yield inner

    def bind(self, outer: Point, here: Point) -> Point:
        """`outer` with what one more loop has decided, and every coordinate that follows."""
        coordinates = {**outer.coordinates, **here.coordinates}
        for derived, form in self.forms.items():
            if derived not in coordinates and form.keys() <= coordinates.keys():
                value = sum((coordinates[level] * factor for level, factor in form.items()), ZERO)
                coordinates[derived] = self.builder.let(identifier(derived), value)
        point = Point(
            coordinates,
            {**outer.spans, **here.spans},
            {**outer.values, **here.values},
            outer.mask & here.mask,
            outer.copies + here.copies,
            tabled=outer.tabled,
        )
        for operand in self.sought:
            point = looked_up(point, operand, self.schedule.tables)
        return point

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
