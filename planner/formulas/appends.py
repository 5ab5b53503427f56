"""The step, and the format, for a result whose pattern the loops discover."""

from dataclasses import replace
from itertools import takewhile

from ust.codegen.expression import Access, Assignment, Coordinate, Expression, accesses
from ust.codegen.schedule import Loop, Schedule
from ust.codegen.support import ordered, support
from ust.formats.axes import Dimension, standard_dimensions
from ust.formats.dtypes import DType, accumulator_type
from ust.formats.format import TensorFormat, build
from ust.formats.levels import Compressed, Dense, Level, Singleton

from .estimates import most_entries, skew_of
from .formula import Placement
from .joins import Join
from .steps import Append, Described, Request
from .tensors import Tensors


def in_layout(tensors: Tensors, assignment: Assignment, dtype: DType) -> Access | None:
    """Operands that all have one layout of blocks or diagonals are merged a block at a time."""
    value, indices = assignment.value, assignment.output.indices
    first, *_ = patterns = tensors.patterns(value)
    format = tensors.format(first).canonical
    axes = format.axes_over(first.indices)
    if assignment.reductions or set(first.indices) != set(indices) or format.tail == len(axes):
        return None
    for each in patterns:
        own = tensors.format(each)
        same = own.without_widths.levels == format.levels and own.axes_over(each.indices) == axes
        if not (same and tensors[each].regular):
            return None
    run = format.run(format.tail - 1)
    if format.is_coded or len(run) > 1 or not all(each.full for each in format.levels[: run.start]):
        return None
    if format.head or not format.levels[run.start].branches:
        return None
    leaders = tensors.leaders(value)
    cover = (leaders[sources[0]] for sources in ordered(tensors.support(value)))  # type: ignore[index]
    over = tuple(dict.fromkeys(each.operand for each in cover))
    loops = tuple(Loop(axis, over=over if k in run else ()) for k, axis in enumerate(axes))
    entries = sum(tensors[each].entries for each in patterns)
    join = Join(0, value, first.indices, Schedule(loops, frozenset(axes[:1])), {}, entries, entries)
    own = format.transposed([first.indices.index(index) for index in indices])
    return _added(tensors, value, join, indices, own, dtype)


def joined(tensors: Tensors, value: Expression, join: Join, request: Request) -> Access:
    """`value` is the join's, with operands that may have been converted and renamed."""
    indices, placement = request.indices, request.placement
    names = dict(zip(*([each.operand for each in accesses(e)] for e in (join.value, value))))
    join = join._replace(schedule=_renamed(join.schedule, names))
    loops, order, in_order = join.schedule.loops, [indices.index(d) for d in join.outputs], True
    counted = takewhile(
        lambda pair: pair[0].axis == pair[1] and not pair[0].over, zip(loops, join.outputs[:-1])
    )
    lists = request.format is not None and not request.format.levels[0].full
    dense = 0 if lists else len(list(counted))
    if placement:
        extents, moved = tensors.extents(value), placement.coordinates
        apart = len(moved) == len(indices) and all(
            set(e.free) <= {d} for e, d in zip(moved, indices)
        )
        in_order = placement.ordered and (apart or join.outputs == indices)
        order = order if apart else list(range(len(moved)))
        stays = [
            moved[d] == Coordinate(index) and placement.shape[d] == extents[index]
            for d, index in zip(order[:-1], join.outputs[:dense])
        ]
        dense = len(list(takewhile(bool, stays)))
        indices = tuple(
            join.outputs[order.index(d)] if order.index(d) < dense else Dimension(f"moved{d}")
            for d in range(len(moved))
        )
    sparse = len(order) - dense
    levels: list[Level] = [*[Dense()] * dense, Compressed(unique=sparse == 1, ordered=in_order)]
    levels += [Singleton(ordered=in_order)] * (sparse - 1)
    dimensions = standard_dimensions(len(order))
    format = build(dimensions, tuple(zip((dimensions[d] for d in order), levels)))
    return _added(tensors, value, join, indices, format, request.dtype, request.prunes, placement)


def _renamed(schedule: Schedule, names: dict[str, str]) -> Schedule:
    def renamed(loop: Loop) -> Loop:
        return replace(loop, over=tuple(map(names.__getitem__, loop.over)))

    return replace(
        schedule,
        loops=tuple(map(renamed, schedule.loops)),
        tables=frozenset((names[name], k) for name, k in schedule.tables),
        drain=schedule.drain and renamed(schedule.drain),
    )


def _added(
    tensors: Tensors,
    value: Expression,
    join: Join,
    indices: tuple[Dimension, ...],
    format: TensorFormat,
    dtype: DType,
    prunes: bool = False,
    placement: Placement | None = None,
) -> Access:
    extents = tensors.extents(value)
    shape = placement.shape if placement else tuple(extents[index] for index in indices)
    sources = list(map(tensors.sparsity, tensors.patterns(value)))
    all_meet = len(support(value, tensors.sparse, every_reduction=True)) == 1 and not placement
    skews = tuple(skew_of(index, sources, all_meet) for index in indices)
    entries = min(join.entries, most_entries(dict(zip(indices, skews)), dict(zip(indices, shape))))
    result = tensors.new(indices, Described(format, shape, dtype, entries, skews=skews))
    assignment = Assignment(result, value, accumulator_type(dtype))
    followers, sizes = tensors.followers(value), (shape, extents, join.work, join.entries)
    tensors.steps.append(
        Append(assignment, dtype, followers, join.schedule, format, *sizes, prunes, placement)
    )
    return result
