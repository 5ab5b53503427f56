"""Reductions in registers."""

from collections.abc import Mapping, Sequence
from functools import partial

from ust.formats.dtypes import DType

from ..expression import SUM, Reduce
from ..kernel.algebra import apply, broadcast, constant, lane, lane_sum, select, shuffle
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
    columns = (_totals(column) for column in zip(*(sums[point.copies] for point in points)))
    return [dict(zip(reductions, row)) for row in zip(*columns)]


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
        identity = constant(reduction.reducer.identity.value, dtype)
        self.onto, self.turns = onto, {}
        for width in dict.fromkeys(step.lanes for step in steps):
            count = loops[-1].partial_sums if loops and width == steps[0].lanes else 1
            initial = [broadcast(identity, point.lanes * width)] * count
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

    def tree(self, parts: Sequence[Expr]) -> Expr:
        if not (half := len(parts) // 2):
            return parts[0]
        sides = self.tree(parts[:half]), self.tree(parts[half:])
        return combined(self.builder, self.reduction.reducer, *sides)

    def across(self, vectors: list[Expr]) -> list[Expr]:
        """The total of each vector. Halving two at once into one takes a third of the steps."""
        count, lanes = len(vectors), vectors[0].type.lanes
        if count.bit_count() > 1 or count > lanes:
            half = min(1 << (count - 1).bit_length() - 1, lanes)
            return self.across(vectors[:half]) + self.across(vectors[half:])
        if count == 1 and self.reduction.reducer == SUM:
            return [lane_sum(vectors[0])]
        for width in (lanes >> n for n in range(1, lanes.bit_length())):
            # Each run of twice this width belongs to one total.
            pairs = list(zip(vectors[::2], vectors[1::2])) or [(vectors[0], vectors[0])]
            every = range(min(len(vectors), 2) * vectors[0].type.lanes)
            picks = [[n for n in every if n // width % 2 == side] for side in range(2)]
            let = partial(self.builder.let, "lanes")
            pairs = [(let(first), let(second)) for first, second in pairs]
            vectors = [self.tree([shuffle(*pair, side) for side in picks]) for pair in pairs]
        totals = self.builder.let("totals", vectors[0])
        return [lane(totals, n) for n in range(count)] if count > 1 else [totals]


def _totals(sums: Sequence[_Sum]) -> list[Total]:
    """Of one reduction, at points that have shared their loops."""
    parts = [[each.point.value(each.onto)] if each.onto else [] for each in sums]
    for width in sums[0].turns:
        found = [each.tree(each.turns[width]) for each in sums]
        for own, part in zip(parts, sums[0].across(found) if width > 1 else found):
            own.append(part)
    return [Total(each.tree(own), each.found or TRUE) for each, own in zip(sums, parts)]
