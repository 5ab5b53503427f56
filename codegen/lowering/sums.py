"""Reductions in registers."""

from collections.abc import Mapping, Sequence

from ust.formats.dtypes import DType

from ..expression import SUM, Reduce
from ..kernel.algebra import apply, broadcast, constant, halves, lane_sum, select
from ..kernel.nodes import FALSE, TRUE, Expr, Var
from ..schedule import Loop, Step
from .loops import Nest, Points
from .operands import Operand
from .points import Point
from .values import Total, Totals, Values, combined


def reduce_over(
    nest: Nest,
    loops: Sequence[Loop],
    points: Points,
    reductions: Mapping[Reduce, DType],
    onto: Operand | None = None,
    notes_presence: bool = False,
) -> list[Totals]:
    """Run the loops for all the points together. A sum starts from what `onto` holds, if given."""
    if not reductions:
        return [{} for _ in points]
    depth = len(points[0].copies)
    sums = {
        point.copies: [
            _Sum(nest, loops, point, reduction, dtype, onto, notes_presence)
            for reduction, dtype in reductions.items()
        ]
        for point in points
    }
    for inner in nest.walk(loops, points):
        for point in inner:
            values = nest.at(point)
            for each in sums[point.copies[:depth]]:
                each.add(values)
    return [{each.reduction: each.total() for each in sums[point.copies]} for point in points]


def accumulated(values: Values, reduction: Reduce, before: Expr, fused: bool) -> Expr:
    """`before` with one more term, which is taken to be present."""
    term, dtype = reduction.value, before.type.dtype
    fuses = fused and dtype.kind == "f" and reduction.reducer == SUM
    if fuses and (factors := values.factors(term, dtype)):
        return apply("fma", *factors, before)
    return combined(values.builder, reduction.reducer, before, values.if_present(term, dtype))


class _Sum:
    """One reduction at one point. For each width of the steps, copies take turns on variables."""

    def __init__(
        self,
        nest: Nest,
        loops: Sequence[Loop],
        point: Point,
        reduction: Reduce,
        dtype: DType,
        onto: Operand | None,
        notes_presence: bool,
    ) -> None:
        self.nest, self.builder, self.point, self.reduction = nest, nest.builder, point, reduction
        self.vector_loops = [loop for loop in loops if loop.steps[0].lanes > 1]
        steps = self.vector_loops[0].steps if self.vector_loops else (Step(),)
        lanes = max((each.type.lanes for each in point.coordinates.values()), default=1)
        identity = constant(reduction.reducer.identity.value, dtype)
        self.onto, self.turns = onto, {}
        for width in dict.fromkeys(step.lanes for step in steps):
            count = loops[-1].partial_sums if loops and width == steps[0].lanes else 1
            initial = [broadcast(identity, lanes * width)] * count
            if onto and width == 1:
                initial[0], self.onto = point.value(onto), None
            self.turns[width] = [self.builder.variable("sum", each) for each in initial]
        self.found = self.builder.variable("found", FALSE) if notes_presence else None

    def add(self, values: Values) -> None:
        point = values.point
        widths = (point.coordinates[loop.axis].type.lanes for loop in self.vector_loops)
        turns = self.turns[max(widths, default=1)]
        before: Var = turns[point.turn % len(turns)]
        # An idle lane holds zero times something, which is NaN if that is not finite.
        active = TRUE if point.mask == self.point.mask else point.mask
        active &= values.present(self.reduction.value)
        after = accumulated(values, self.reduction, before, self.nest.schedule.fused)
        self.builder.assign(before, select(active, after, before))
        if self.found:
            self.builder.assign(self.found, self.found | active)

    def total(self) -> Total:
        parts = [self.point.value(self.onto)] if self.onto else []
        for width, turns in self.turns.items():
            parts.append(self._across(self._tree(turns)) if width > 1 else self._tree(turns))
        return Total(self._tree(parts), self.found or TRUE)

    def _tree(self, parts: Sequence[Expr]) -> Expr:
        if not (half := len(parts) // 2):
            return parts[0]
        sides = self._tree(parts[:half]), self._tree(parts[half:])
        return combined(self.builder, self.reduction.reducer, *sides)

    def _across(self, vector: Expr) -> Expr:
        if self.reduction.reducer == SUM:
            return lane_sum(vector)
        while vector.type.lanes > 1:
            vector = self._tree(halves(self.builder.let("lanes", vector)))
        return vector
