"""What a nest means: its expression at every point at once, in NumPy."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ust.codegen.expression import (
    LEFT,
    RIGHT,
    Access,
    Apply,
    Coordinate,
    Expression,
    Literal,
    Reduce,
    Stored,
    Typed,
    typed_children,
)
from ust.codegen.kernel.algebra import constant
from ust.codegen.kernel.builder import KernelBuilder
from ust.codegen.kernel.nodes import Buffer, Kernel
from ust.codegen.kernel.operators import OPERATORS, converted
from ust.codegen.lowering.loops import Nest
from ust.codegen.lowering.operands import Operand
from ust.codegen.schedule import Loop, Schedule
from ust.codegen.stages import Place, Stage
from ust.codegen.support import present_where
from ust.formats.axes import Axis, Dimension
from ust.formats.dtypes import BOOL, INT64, Array, DType, accumulator_type, double_type
from ust.formats.storage import Storage, StorageType
from ust.planner import staging
from ust.planner.problem import Problem

from .simulation import in_place

_LISTED = Buffer("listed", INT64, writable=True)


class Points(NamedTuple):
    """Arrays that broadcast together."""

    coordinates: dict[Any, Array]
    positions: dict[str, Array]  # of sparse operands by level, which is the last axis; -1 if absent


def expected(problem: Problem, values: Mapping[str, Array]) -> tuple[Array, Array]:
    """The numbers of the output's slots that are set, in C order, and their values."""
    assignment, output = problem.assignment, problem.assignment.output
    shape, totals = values[output.operand].shape, {}

    def slots(points: Points) -> Array:
        place = _Meaning(problem, values, points, {}).place(output)
        return np.ravel_multi_index(np.broadcast_arrays(*place), shape) if shape else np.int64(0)  # type: ignore[return-value]

    with np.errstate(all="ignore"):
        if assignment.reductions:
            terms = _points(problem, list(problem.extents), len(problem.axes))
            meaning, targets = _Meaning(problem, values, terms, {}), slots(terms)
            for reduction, dtype in assignment.reductions.items():
                totals[reduction] = meaning.totals(reduction, dtype, targets, int(np.prod(shape)))
        depth = sum(map(problem.is_output, problem.axes)) if assignment.pattern else 0
        points = _points(problem, list(output.indices), depth)
        places = slots(points)
        meaning = _Meaning(problem, values, points, {k: v[places] for k, v in totals.items()})
        result = meaning.value(assignment.value, assignment.dtype)
        result = converted(np.asarray(result), values[output.operand].dtype)
    return np.ravel(places), np.broadcast_to(result, np.shape(places)).ravel()


def _points(problem: Problem, indices: list[Dimension], depth: int) -> Points:
    """The slots of the driver's first levels, each with every value of the other indices."""
    listed = _listing(problem.sparse, problem.driver, depth) if problem.driver and depth else None
    free = [index for index in indices if not listed or index not in listed.coordinates]
    grid = np.indices([1, *(problem.length(index) for index in free)], sparse=True)[1:]
    points, spread = Points(dict(zip(free, grid)), {}), (slice(None), *[None] * len(free))
    if listed:
        points.coordinates.update({k: v[spread] for k, v in listed.coordinates.items()})
        points.positions.update({k: v[spread] for k, v in listed.positions.items()})
    for access in problem.sought:
        if points.coordinates.keys() >= set(access.indices):
            storage = problem.storages[access.operand]
            coordinates, positions = _listing(storage, access, len(storage.format.levels))
            table = np.full((*storage.shape, storage.format.tail), -1)
            table[*(coordinates[index] for index in access.indices)] = positions[access.operand]
            found = table[*(points.coordinates[index] for index in access.indices)]
            points.positions[access.operand] = found
    return points


def _listing(storage: Storage, access: Access, depth: int) -> Points:
    axes = storage.format.axes_over(access.indices)[:depth]
    indices = [index for index in access.indices if any(index in a.dimensions for a in axes)]
    levels = min(depth, storage.format.tail)
    room = storage.val.size + sum(map(storage.positions, range(levels))) * max(storage.shape)
    listed = np.full((room, len(indices) + levels), -1)
    extents = dict(zip(access.indices, storage.shape))
    names = dict(zip(storage.format.dimensions, access.indices))
    named = (axis.at(names) for axis in storage.intervals)
    bounds: dict[Axis, tuple[int, int]] = {axis: axis.interval(extents) for axis in named}
    buffers, scalars = staging.arguments({access.operand: storage}, bounds, [])
    kernel = _lister(access, storage.type, axes, tuple(indices), levels)
    in_place([Stage(kernel, buffers | {_LISTED.name: Place(listed)}, scalars)], (), True)()
    listed = listed[listed[:, 0] >= 0]
    return Points(dict(zip(indices, listed.T)), {access.operand: listed[:, len(indices) :]})


@lru_cache(maxsize=256)
def _lister(
    access: Access,
    type: StorageType,
    axes: tuple[Axis, ...],
    indices: tuple[Dimension, ...],
    levels: int,
) -> Kernel:
    """Plain loops that write down each slot's coordinates and positions."""
    builder = KernelBuilder()
    operand, cursor = Operand(builder, access, type), builder.variable("cursor", 0)
    loops = tuple(map(Loop, type.format.axes_over(access.indices)))
    for (point,) in Nest(builder, Schedule(loops), operand, {}).walk(loops[: len(axes)]):
        positions = (point.span(operand, k).start for k in range(levels))
        for word in (*(point.coordinates[index] for index in indices), *positions):
            builder.store(_LISTED, builder.let("place", cursor), word)
            builder.assign(cursor, cursor + 1)
    return builder.finish("list")


class _Meaning:
    """The rules of `codegen.expression` and `codegen.support`."""

    def __init__(
        self,
        problem: Problem,
        values: Mapping[str, Array],
        points: Points,
        known: Mapping[Any, Any],
    ) -> None:
        self.problem, self.values, self.points, self.known = problem, values, points, known
        self.leaders = dict(problem.typing.followers)

    def _position(self, access: Access) -> Any:
        format = self.problem.storages[access.operand].format
        leader = self.leaders.get(access.operand, access.operand)
        return self.points.positions[leader][..., format.tail - 1] if format.is_sparse else 0

    def place(self, access: Access) -> tuple[Array, ...]:
        """In the operand's array of values."""
        storage = self.problem.storages[access.operand]
        format, axes = storage.format, storage.format.axes_over(access.indices)
        full = [*range(format.head), *range(format.tail, len(axes))]
        place = [axes[k].at(self.points.coordinates) - storage.bounds[k][0] for k in full]
        place[format.head : format.head] = [self._position(access)] * format.is_sparse
        return tuple(place)

    def present(self, expression: Expression) -> Any:
        match expression:
            case Access() if expression not in self.known:
                return np.asarray(self._position(expression) >= 0)
            case Typed(value) | Stored(value):
                return self.present(value)
            case Apply("mask", (condition, _)):
                return self.value(condition, BOOL)
            case Apply(name, operands):
                return present_where(name, list(map(self.present, operands)))
        return np.True_

    def value(self, expression: Expression, dtype: DType) -> Array:
        found = converted(np.asarray(self._compute(expression, dtype)), double_type(dtype))
        present = self.present(expression)
        return found if present.all() else np.where(present, found, found.dtype.type(0))

    def _compute(self, expression: Expression, dtype: DType) -> Any:
        match expression:
            case _ if expression in self.known:
                return self.known[expression]
            case Access(name) if not self.values[name].size:
                return 0
            case Access(name):
                return self.values[name][self.place(expression)]
            case Literal(value):
                return np.array(constant(value, dtype).value, double_type(dtype))  # type: ignore[attr-defined]
            case Coordinate(index):
                return self.points.coordinates[index]
            case Stored():
                return True
            case Typed(value, own):
                return converted(self.value(value, accumulator_type(own)), double_type(own))
            case Apply("mask", (_, value)):
                return self.value(value, dtype)
            case Apply(name):
                operands = (self.value(*each) for each in typed_children(expression, dtype))
                return OPERATORS[name].function(*operands)
        raise TypeError(f"cannot evaluate {expression}")

    def totals(self, reduction: Reduce, dtype: DType, targets: Array, count: int) -> Array:
        term, (_, combine, identity) = reduction.value, reduction.reducer
        coordinates = self.points.coordinates.values()
        parts = targets, self.value(term, dtype), self.present(term), *coordinates
        targets, terms, present, *_ = np.broadcast_arrays(*parts)
        targets, terms = targets[present], terms[present]
        totals = np.full(count, self.value(identity, dtype))
        if isinstance(combine, Apply) and combine.operands == (LEFT, RIGHT):
            if isinstance(function := OPERATORS[combine.operator].function, np.ufunc):
                function.at(totals, targets, terms)
                return totals
        while len(targets):  # each output's first term, then each one's second
            places, first = np.unique(targets, return_index=True)
            sides = {LEFT: totals[places], RIGHT: terms[first]}
            totals[places] = _Meaning(self.problem, {}, self.points, sides).value(combine, dtype)
            targets, terms = np.delete(targets, first), np.delete(terms, first)
        return totals
