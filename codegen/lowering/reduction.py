"""Assignments to an output whose slots are known: a dense one, or one with an operand's pattern."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from ust.formats.axes import Axis
from ust.formats.dtypes import BOOL
from ust.formats.inverse import closure
from ust.formats.storage import StorageType

from ..expression import SUM, Assignment, accesses
from ..kernel.algebra import broadcast, cast, constant, lane_count
from ..kernel.builder import KernelBuilder
from ..kernel.nodes import ZERO, Buffer, Const, Expr, Kernel
from ..schedule import Loop, Schedule, ScheduleError
from .loops import Nest
from .operands import Typing, operands_of
from .points import Point
from .shares import shares
from .sums import reduce_over
from .tiles import tile_sums
from .values import Total, Totals

ALARM = Buffer("alarm", BOOL, writable=True)


@lru_cache(maxsize=1024)
def lower_dense(assignment: Assignment, typing: Typing, schedule: Schedule) -> Kernel:
    """A kernel that sets every element of the output inside its task's window."""
    builder = KernelBuilder()
    nest = nest_for(builder, assignment, typing, schedule)
    for _ in shares(nest):
        emit(nest, assignment)
    return builder.finish("contract" if assignment.reductions else "map", schedule.group)


def nest_for(
    builder: KernelBuilder, assignment: Assignment, typing: Typing, schedule: Schedule
) -> Nest:
    """The first sparse operand drives the loops, and the others are looked up."""
    operands = operands_of(builder, assignment.accesses, typing, assignment.output)
    leaders = [operand for operand in operands.values() if operand.leads]
    return Nest(builder, schedule, next(iter(leaders), None), operands, leaders[1:])


def emit(nest: Nest, assignment: Assignment) -> None:
    _Reduction(nest, assignment).emit()


def writes_once(
    assignment: Assignment, types: Mapping[str, StorageType], schedule: Schedule
) -> bool:
    """Whether the loops finish each output element in one visit, which then stores it."""
    partial = {
        axis
        for access in ([] if assignment.pattern else accesses(assignment.value))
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
    if not assignment.reductions:
        return len(loops)
    for depth in range(len(loops) + 1):
        if closure(loop.axis for loop in loops[:depth]) >= set(assignment.output.indices):
            return depth
    raise ScheduleError(f"the loops do not cover {assignment.output}")


class _Reduction:
    def __init__(self, nest: Nest, assignment: Assignment) -> None:
        self.nest, self.builder, self.assignment = nest, nest.builder, assignment
        self.output, self.dtype = nest.operands[assignment.output], assignment.dtype
        loops, reductions = nest.schedule.loops, list(assignment.reductions)
        depth = output_depth(assignment, loops)
        self.outer, self.inner = loops[:depth], loops[depth:]
        self.atomic = nest.schedule.atomic
        types = {operand.name: operand.type for operand in nest.operands.values()}
        once = writes_once(assignment, types, nest.schedule) and not self.atomic
        self.revisits = not once and not self.atomic
        if not once and ([assignment.value] != reductions or self.output.val.dtype != self.dtype):
            raise ScheduleError(f"loops that revisit {assignment.output} can only add a plain sum")
        if self.atomic and reductions[0].reducer != SUM:
            raise ScheduleError("only a sum can be added atomically")

    def emit(self) -> None:
        if self.revisits:
            self._clear()
        for point, totals in self._totals():
            self._store(point, self.nest.at(point, totals).value(self.assignment.value, self.dtype))

    def _totals(self) -> Iterator[tuple[Point, Totals]]:
        nest, reductions = self.nest, self.assignment.reductions
        if nest.schedule.tiled:
            (sum,) = reductions
            for point, total in tile_sums(nest, self.assignment, sum.value):
                yield point, {sum: Total(total)}
            return
        onto = self.output if self.revisits else None
        for points in nest.walk(self.outer):
            yield from zip(points, reduce_over(nest, self.inner, points, reductions, onto))

    def _clear(self) -> None:
        # Innermost, the contiguous index: LLVM turns that loop into a memset.
        contiguous: dict[Axis, bool] = dict(zip(self.output.axes, self.output.type.val.contiguous))
        loops = [Loop(axis) for axis in sorted(contiguous, key=contiguous.__getitem__)]
        (reduction,) = self.assignment.reductions
        clearing = Nest(self.builder, Schedule(tuple(loops)), None, {})
        clearing.computed = self.nest.computed
        for (point,) in clearing.walk(loops):
            self._store(point, constant(reduction.reducer.identity.value, self.dtype))

    def _store(self, point: Point, value: Expr) -> None:
        value, index = self.builder.let("result", value), point.index(self.output)
        self.builder.store(self.output.val, index, value, point.mask, self.atomic)
        if self.assignment.watch and not isinstance(value, Const):
            self._raise_alarm(cast(value - value, BOOL) & point.mask)

    def _raise_alarm(self, faulty: Expr) -> None:
        if any(loop.spread for loop in self.nest.schedule.loops):
            # A GPU's threads need not agree before they store.
            self.builder.store(ALARM, broadcast(ZERO, faulty.type.lanes), 1, faulty)
            return
        with self.builder.when(lane_count(faulty) > 0):
            self.builder.store(ALARM, ZERO, 1)
