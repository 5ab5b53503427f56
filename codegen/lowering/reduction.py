"""Assignments to a dense output, with sums kept in registers."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from ust.formats.axes import Axis
from ust.formats.dtypes import BOOL
from ust.formats.inverse import closure
from ust.formats.storage import StorageType

from ..expression import Apply, Assignment, Expression, accesses
from ..kernel.algebra import apply, cast, lane_count, lane_sum, select, zero
from ..kernel.builder import KernelBuilder
from ..kernel.nodes import ZERO, Buffer, Const, Expr, Kernel, Type, Var
from ..schedule import Loop, Schedule, ScheduleError, Step
from .loops import Nest, Points
from .operands import Operand
from .points import Point
from .shares import shares
from .tiles import tile_sums

ALARM = Buffer("alarm", BOOL, writable=True)


@lru_cache(maxsize=1024)
def lower_dense(
    assignment: Assignment, typed: tuple[tuple[str, StorageType], ...], schedule: Schedule
) -> Kernel:
    """A kernel that sets every element of the output inside its task's window."""
    builder, types = KernelBuilder(), dict(typed)
    operands = {
        access: Operand(builder, access, types[access.operand], access == assignment.output)
        for access in [*accesses(assignment.value), assignment.output]
    }
    drivers = [operand for operand in operands.values() if not operand.format.is_strided]
    nest = Nest(builder, schedule, drivers, operands)
    for _ in shares(nest):
        _Reduction(nest, assignment, types).emit()
    return builder.finish("contract" if assignment.reductions else "map", schedule.group)


def writes_once(
    assignment: Assignment, types: Mapping[str, StorageType], schedule: Schedule
) -> bool:
    """Whether the loops finish each output element in one visit, which then stores it."""
    partial = {
        axis
        for access in accesses(assignment.value)
        for format in [types[access.operand].format]
        for k, axis in enumerate(format.axes_over(access.indices))
        if not format.levels[k].full or format.stretches(k)
    }
    return schedule.tiled or all(
        loop.axis.dimensions <= set(assignment.output.indices) and loop.axis not in partial
        for loop in schedule.loops[: output_depth(assignment, schedule.loops)]
    )


def output_depth(assignment: Assignment, loops: Sequence[Loop]) -> int:
    """How many loops it takes to reach one output element. The rest only add to it."""
    for depth in range(len(loops) + 1):
        if closure(loop.axis for loop in loops[:depth]) >= set(assignment.output.indices):
            return depth
    raise ScheduleError(f"the loops do not cover {assignment.output}")


class _Reduction:
    def __init__(
        self, nest: Nest, assignment: Assignment, types: Mapping[str, StorageType]
    ) -> None:
        self.nest, self.builder, self.assignment = nest, nest.builder, assignment
        self.output, self.dtype = nest.operands[assignment.output], assignment.dtype
        loops = nest.schedule.loops
        depth = output_depth(assignment, loops)
        self.outer, self.inner = loops[:depth], loops[depth:]
        self.atomic = nest.schedule.atomic
        once = writes_once(assignment, types, nest.schedule) and not self.atomic
        self.revisits = not once and not self.atomic
        if not once and (
            [assignment.value] != assignment.reductions or self.output.val.dtype != self.dtype
        ):
            raise ScheduleError(f"loops that revisit {assignment.output} can only add a plain sum")

    def emit(self) -> None:
        if self.revisits:
            self._clear()
        for point, total in self._totals():
            self._store(point, self.nest.evaluate(self.assignment.value, point, self.dtype, total))

    def _totals(self) -> Iterator[tuple[Point, Expr]]:
        sum = next(iter(self.assignment.reductions), None)
        if sum is not None and self.nest.schedule.tiled:
            yield from tile_sums(self.nest, self.assignment, sum.value)
            return
        for points in self.nest.walk(self.outer):
            yield from zip(points, self._sums(sum.value, points) if sum else [ZERO] * len(points))

    def _clear(self) -> None:
        # Innermost, the contiguous index: LLVM turns that loop into a memset.
        contiguous: dict[Axis, bool] = dict(zip(self.output.axes, self.output.type.val.contiguous))
        loops = [Loop(axis) for axis in sorted(contiguous, key=contiguous.__getitem__)]
        for (point,) in Nest(self.builder, Schedule(tuple(loops)), [], {}).walk(loops):
            self._store(point, zero(Type(self.dtype)))

    def _sums(self, term: Expression, points: Points) -> list[Expr]:
        """Run the inner loops, and give each point's sum so far."""
        outer = {point.copies: point for point in points}
        accumulators = {point.copies: self._accumulators(point) for point in points}
        for inner in self.nest.walk(self.inner, points):
            for point in inner:
                copies = point.copies[: len(self.outer)]
                width = max(
                    (
                        point.coordinates[loop.axis].type.lanes
                        for loop in self.inner
                        if loop.steps[0].lanes > 1
                    ),
                    default=1,
                )
                turns = accumulators[copies][width]
                accumulator = turns[point.turn % len(turns)]
                updated = self._plus(accumulator, term, point)
                if point.mask != outer[copies].mask:
                    # An idle lane holds zero times something, which is NaN if that is not finite.
                    updated = select(point.mask, updated, accumulator)
                self.builder.assign(accumulator, updated)
        return [self._total(point, accumulators[point.copies]) for point in points]

    def _accumulators(self, point: Point) -> dict[int, list[Var]]:
        """For each width of the inner steps, the variables that their copies take turns on."""
        turns = self.inner[-1].partial_sums if self.inner else 1
        steps = max(
            (loop.steps for loop in self.inner), key=lambda steps: steps[0].lanes, default=(Step(),)
        )
        lanes = self.output.value_index(ZERO, point.coordinates).type.lanes
        accumulators = {}
        for width in dict.fromkeys(step.lanes for step in steps):
            initial = [zero(Type(self.dtype, lanes * width))] * (
                turns if width == steps[0].lanes else 1
            )
            if self.revisits and width == 1:
                initial[0] = point.value(self.output)
            accumulators[width] = [self.builder.variable("sum", each) for each in initial]
        return accumulators

    def _total(self, point: Point, accumulators: Mapping[int, Sequence[Var]]) -> Expr:
        parts = [point.value(self.output)] if self.revisits and 1 not in accumulators else []
        for width, turns in accumulators.items():
            parts.append(lane_sum(_tree_sum(turns)) if width > 1 else _tree_sum(turns))
        return _tree_sum(parts)

    def _plus(self, accumulator: Var, term: Expression, point: Point) -> Expr:
        fuses = self.nest.schedule.fused and self.dtype.kind == "f"
        if fuses and isinstance(term, Apply) and term.operator == "mul":
            factors = (self.nest.evaluate(factor, point, self.dtype) for factor in term.operands)
            return apply("fma", *factors, accumulator)
        return accumulator + self.nest.evaluate(term, point, self.dtype)

    def _store(self, point: Point, value: Expr) -> None:
        index, value = (
            self.output.value_index(ZERO, point.coordinates),
            self.builder.let("result", value),
        )
        self.builder.store(self.output.val, index, value, point.mask, self.atomic)
        if self.assignment.watch and not isinstance(value, Const):
            with self.builder.when(lane_count(cast(value - value, BOOL) & point.mask) > 0):
                self.builder.store(ALARM, ZERO, 1)


def _tree_sum(parts: Sequence[Expr]) -> Expr:
    half = len(parts) // 2
    return _tree_sum(parts[:half]) + _tree_sum(parts[half:]) if half else parts[0]
