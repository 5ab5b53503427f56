"""Schedules for a GPU, from the capabilities of levels and the lengths of their segments.

Where the format can find any output row, a group of threads owns it and stores it once. Elsewhere
groups follow the storage, and add to the output atomically.
"""

import math
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from ust.codegen.cuda.printer import TILE_WIDTH, WARP
from ust.codegen.expression import SUM, accesses
from ust.codegen.lowering.reduction import output_depth, writes_once
from ust.codegen.schedule import Loop, Schedule, Step
from ust.formats.axes import Axis, Dimension, Remainder
from ust.formats.dtypes import FLOAT32, accumulator_type

from .problem import Problem

_BLOCK = 256
_UNROLLED = (Step(4), Step())  # four loads in flight for each thread
_RESIDENT = 200_000  # threads that a large GPU runs at once
_GROUPS = {1: "a thread", WARP: "a warp", _BLOCK: "a block"}


class Choice(NamedTuple):
    schedule: Schedule
    reason: str


def schedule(problem: Problem, vector: Dimension | None, deterministic: bool) -> Choice:
    """`vector` is the dense output index, if any, that lanes run along."""
    if problem.driver is None:
        return _dense(problem, vector)
    if not _is_plain(problem):
        return _by_rows(problem, vector, None if problem.assignment.pattern else _owned(problem))
    if vector is not None and (tiled := tile_product(problem, vector)):
        return tiled
    if vector is None and problem.interleaving and not WARP % problem.interleaving[0]:
        return _interleaved(problem, problem.interleaving[0])
    owned = _owned(problem)
    if owned is not None and not owned[0] and not deterministic:
        owned = None  # a sparse vector has one row, which is too little to own
    by_rows = _by_rows(problem, vector, owned)
    if deterministic or not _can_share(problem):
        return by_rows
    by_runs = problem.sparse.format.groups(0) and vector is not None
    if by_runs or _is_skewed(problem, by_rows.schedule):
        return _by_shares(problem, vector)
    return by_rows


def _only_adds(problem: Problem) -> bool:
    """Threads exchange their partial results only to add them."""
    return all(reduction.reducer == SUM for reduction in problem.assignment.reductions)


def _is_plain(problem: Problem) -> bool:
    """Whether it is one sum over the driver's own indices, into a dense output."""
    assignment = problem.assignment
    dotted = set(problem.summed) & set(problem.free)
    return (
        len(assignment.reductions) == 1
        and _only_adds(problem)
        and not (assignment.pattern or dotted)
    )


def is_repeatable(problem: Problem, schedule: Schedule) -> bool:
    """Whether each output gets at most one atomic addition, so that their order cannot matter."""
    if not schedule.atomic:
        return True
    levels = dict(zip(problem.axes, problem.sparse.format.levels))
    depth = output_depth(problem.assignment, schedule.loops)
    outer, inner = schedule.loops[:depth], schedule.loops[depth:]
    unique = all(loop.axis not in levels or levels[loop.axis].unique for loop in outer)
    divided = schedule.share or any(loop.spread for loop in inner)
    return unique and not divided and all(problem.is_output(loop.axis) for loop in outer)


def grid(problem: Problem, schedule: Schedule) -> tuple[int, ...]:
    """How many iterations lie along each axis of the grid."""
    counts = [1, 1, 1]
    if schedule.share:
        counts[0] = -(-shared_positions(problem, schedule) // schedule.share)
    for loop in schedule.loops:
        if loop.spread:
            k = problem.axes.index(loop.axis) if loop.axis in problem.axes else None
            stored = k is not None and not problem.sparse.format.levels[k].full
            length = problem.sparse.positions(k or 0) if stored else problem.length(loop.axis)
            counts[loop.spread - 1] = -(-length // loop.steps[0].size)
    return tuple(counts)


def shared_positions(problem: Problem, schedule: Schedule) -> int:
    """Those of the last sliced level, and of the root above it."""
    k = max(problem.axes.index(loop.axis) for loop in schedule.loops if loop.sliced)
    return sum(map(problem.sparse.positions, range(k + 1)))


def _is_summed(problem: Problem, axis: Axis) -> bool:
    return axis.dimensions.isdisjoint(problem.assignment.output.indices)


def _power_of_two(at_least: float, most: int) -> int:
    return min(most, 1 << (max(1, math.ceil(at_least)) - 1).bit_length())


def _lanes(count: int) -> tuple[Step, ...]:
    return (Step(1, count, masked=count > 1),)


def _vector_loop(problem: Problem, axis: Axis) -> tuple[Loop, int]:
    """A loop whose threads each move up to 16 bytes at a time, and the size of their group."""
    length = problem.length(axis)
    slots = min(4, max(1, 16 // problem.assignment.dtype.itemsize)) if length >= 4 else 1
    group = _power_of_two(length / slots, WARP)
    return Loop(axis, _lanes(group * slots)), group


def _spread(problem: Problem, axes: list[Axis], places: list[int]) -> list[Loop]:
    """Loops over independent axes, the longest of them on these axes of the grid."""
    longest = sorted(axes, key=lambda axis: -problem.length(axis))
    spread = dict(zip(longest, places))
    return [Loop(axis, spread=spread.get(axis, 0)) for axis in reversed(longest)]


def _dense(problem: Problem, vector: Dimension | None) -> Choice:
    others: list[Axis] = [index for index in problem.assignment.output.indices if index != vector]
    summed = [Loop(index) for index in problem.summed if index != vector]
    if vector is None:
        return Choice(Schedule(tuple(summed)), "one thread")
    if vector in problem.summed:
        inner, group = _vector_loop(problem, vector) if _only_adds(problem) else (Loop(vector), 1)
        loops = [*_spread(problem, others, [1, 2, 3]), *summed, inner]
        return Choice(Schedule(tuple(loops), group=group), "a group for each element")
    inner, group = _vector_loop(problem, vector)
    if max(map(problem.length, others), default=0) * group < problem.length(vector):
        loops = [*_spread(problem, others, [2, 3]), replace(inner, spread=1)]
    else:
        loops = [*_spread(problem, others, [1, 3]), replace(inner, spread=2)]
    return Choice(Schedule((*loops, *summed), group=group), f"lanes run along `{vector}`")


def _owned(problem: Problem) -> tuple[list[Axis], list[Axis]] | None:
    """The driver's output indices and its other axes, if it can find any row of the output."""
    assert problem.driver is not None
    format, rest = problem.sparse.format, list(problem.axes)
    rows: list[Axis] = [index for index in problem.driver.indices if problem.is_output(index)]
    for index in rows:
        levels = [k for k, axis in enumerate(problem.axes) if axis.dimensions & index.dimensions]
        skew = problem.diagonal
        if skew is not None and index in skew.dimensions and not problem.is_output(skew):
            rest.remove(problem.axes[-1])
        elif all(format.levels[k].full and problem.axes[k].dimensions == {index} for k in levels):
            rest = [axis for axis in rest if axis.dimensions != {index}]
        else:
            return None
    return rows, rest


def _interleaved(problem: Problem, height: int) -> Choice:
    rows, entries = problem.axes
    loops = (
        *_spread(problem, list(problem.free), [2, 3]),
        Loop(rows, _lanes(height), interleaved=True, spread=1),
        Loop(entries, _UNROLLED),
    )
    reason = f"a thread for each `{rows}`, in the order that puts their entries side by side"
    return Choice(Schedule(loops, fused=True, group=height), reason)


def _by_rows(
    problem: Problem, vector: Dimension | None, owned: tuple[list[Axis], list[Axis]] | None
) -> Choice:
    """A group for each row or, with no rows to own, for each position of a level at the top."""
    rows, rest = owned or ([], list(problem.axes))
    places = [place for place in (1, 2, 3) if (place != 1 or owned) and (place != 2 or not vector)]
    free = [index for index in problem.free if index != vector]
    outer = _spread(
        problem, [*rows, *(index for index in free if problem.is_output(index))], places
    )
    # A batch is usually short, so groups go along the longest of the dense levels that lead.
    leading = takewhile(lambda level: level.full, problem.sparse.format.levels[:-1])
    tops = rest[: len(list(leading)) or 1]
    widest = None if owned else max(tops, key=problem.length)
    spreads = problem.sparse.format.divides
    inner = [Loop(axis, spread=int(spreads and axis == widest)) for axis in rest]
    inner += (Loop(index) for index in free if index in problem.summed)
    if vector is not None and vector in problem.summed:
        last, group = _vector_loop(problem, vector) if _only_adds(problem) else (Loop(vector), 1)
        loops = [*outer, *inner, last]
    elif vector is None and (len(inner) > len(rest) or problem.sought or not _only_adds(problem)):
        loops, group = [*outer, *inner], 1
    else:
        loops, group = _with_lanes(problem, vector, outer, inner)
    schedule = Schedule(tuple(loops), fused=True, group=group)
    once = writes_once(problem.assignment, problem.types, schedule)
    atomic = not (once and (owned or problem.assignment.pattern))
    each = next((f"each `{loop.axis}`" for loop in loops if loop.spread == 1), "the whole sum")
    reason = f"{_GROUPS.get(group, 'part of a warp')} for {each}"
    return Choice(replace(schedule, atomic=atomic), reason)


def _with_lanes(
    problem: Problem, vector: Dimension | None, outer: list[Loop], inner: list[Loop]
) -> tuple[list[Loop], int]:
    """All the loops, with lanes along the dense index or else the storage; and their group."""
    format, last = problem.sparse.format, inner[-1]
    k = problem.axes.index(last.axis)
    top = format.run(k).start
    if vector is not None:
        tile, group = _vector_loop(problem, vector)
        if not last.spread and not last.lookahead:
            inner = [*inner[:-1], replace(last, steps=_UNROLLED)]
        return [replace(tile, spread=2), *outer, *inner], group
    if problem.diagonal is not None and problem.axes[-1] not in [loop.axis for loop in inner]:
        return [*outer, *inner[:-1], replace(last, steps=_UNROLLED)], 1  # neighbours coalesce
    if format.levels[k].full:
        across, group = _vector_loop(problem, last.axis)
        if _is_summed(problem, last.axis):
            return [*outer, *inner[:-1], replace(last, steps=across.steps)], group
        group = _power_of_two(problem.length(last.axis), WARP)
        return [*outer, *inner[:-1], replace(last, steps=_lanes(group))], group
    if format.levels[k].coded:
        inner, group = _with_cursor(problem, inner, k)
        return [*outer, *inner], group
    # The lanes take positions of the last run of sparse levels, each at least two.
    n = [loop.axis for loop in inner].index(problem.axes[top])
    length, segments = problem.segment_length(top), problem.sparse.positions(top - 1)
    sums = all(_is_summed(problem, axis) for axis in problem.axes[top:])
    few = sums and not inner[n].spread and length >= 4 * _BLOCK and segments * WARP < _RESIDENT
    group = _BLOCK if few else _power_of_two(length / 3, WARP)
    inner = [*inner[:n], replace(inner[n], steps=_lanes(group)), *inner[n + 1 :]]
    return [*outer, *inner], group


def _with_cursor(problem: Problem, inner: list[Loop], k: int) -> tuple[list[Loop], int]:
    """Lanes for a coded level `k`. They decode it by exchanges, which reach only across a warp."""
    levels, (*loops, last) = problem.sparse.format.levels, inner
    if levels[k].interleaves:
        return [*loops, replace(last, steps=_UNROLLED)], 1  # neighbouring parents coalesce
    length = problem.segment_length(k)
    counted = loops and k and loops[-1].axis == problem.axes[k - 1] and levels[k - 1].full
    if levels[k].lockstep and counted and _is_summed(problem, loops[-1].axis):
        parents = problem.length(loops[-1].axis)
        if parents > length and not loops[-1].spread and _is_summed(problem, last.axis):
            group = _power_of_two(parents, WARP)
            return [*loops[:-1], replace(loops[-1], steps=_lanes(group)), last], group
    group = _power_of_two(length / 3, WARP)
    if levels[k].consecutive and isinstance(last.axis, Remainder) and group > 1:
        group = _power_of_two(last.axis.divisor, WARP)  # its cursor may try every coordinate
    return [*loops, replace(last, steps=_lanes(group))], group


def _can_share(problem: Problem) -> bool:
    """Whether the levels are a root and the entries under it, or sorted runs from the root down."""
    format = problem.sparse.format
    if format.head or format.tail != 2 or format.is_coded or problem.diagonal is not None:
        return False
    if format.groups(0):
        return problem.run_length(0) > 0
    return format.levels[1].branches and not format.levels[1].full


def _is_skewed(problem: Problem, schedule: Schedule) -> bool:
    """Whether the group with the longest segment would still be busy when the rest are done."""
    if not _can_share(problem) or problem.sparse.format.groups(0):
        return False
    along = schedule.group if problem.width == 1 else 1
    turns = problem.sparse.positions(1) * schedule.group / along / _RESIDENT
    return problem.sparse.longest_segment / along > max(64, 2 * turns)


def _by_shares(problem: Problem, vector: Dimension | None) -> Choice:
    format = problem.sparse.format
    inner = [Loop(axis) for axis in problem.axes]
    if format.groups(0):
        inner[0] = replace(inner[0], sliced=True, lookahead=1)
    else:
        inner[0] = replace(inner[0], sliced=not format.levels[0].full)
        inner[1] = replace(inner[1], sliced=True)
    free: list[Axis] = [index for index in problem.free if index != vector]
    outer = _spread(problem, free, [3] if vector else [2, 3])
    loops, group = _with_lanes(problem, vector, outer, inner)
    share = 64 if vector else 32 * group
    reason = "groups take equal shares of the entries, however long the rows are"
    return Choice(Schedule(tuple(loops), fused=True, group=group, atomic=True, share=share), reason)


def tile_product(problem: Problem, vector: Dimension) -> Choice | None:
    """Blocks large enough for tensor cores, times enough columns."""
    format, rows = problem.sparse.format, problem.block_rows
    (sum,) = problem.assignment.reductions
    types = {problem.types[access.operand].val.dtype for access in accesses(sum)}
    if rows is None or len(problem.axes) != format.tail + 2 or problem.length(vector) < 16:
        return None
    (depth,) = set(problem.axes[-2:]) - {rows}
    if not isinstance(depth, Remainder) or problem.is_output(depth) or format.levels[-1].elastic:
        return None
    if (
        problem.assignment.dtype != FLOAT32
        or len(types) > 1
        or set(map(accumulator_type, types)) != {FLOAT32}
    ):
        return None
    sizes_fit = rows.divisor in (16, 32, 48, 64) and depth.divisor % 16 == 0
    outer = [axis for axis in problem.axes[:-2] if problem.is_output(axis)]
    plain = isinstance(depth.whole, Dimension) and depth.whole // depth.divisor in problem.axes
    located = all(format.levels[problem.axes.index(axis)].full for axis in outer)
    if not (sizes_fit and plain and located):
        return None
    free: list[Axis] = [index for index in problem.free if index != vector]
    summed = [axis for axis in problem.axes[:-2] if axis not in outer]
    loops = (
        Loop(vector, _lanes(TILE_WIDTH), spread=2),
        *_spread(problem, outer + free, [1, 3]),
        *map(Loop, [*summed, rows, depth]),
    )
    unit = "fused multiply-adds" if types == {FLOAT32} else "tensor cores"
    reason = f"a block of threads for each row of blocks, on {unit}"
    return Choice(Schedule(loops, fused=True, group=TILE_WIDTH, tiled=True), reason)
