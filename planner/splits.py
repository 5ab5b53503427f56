"""How the tasks of a CPU kernel divide its iteration space.

Tasks own windows of the output wherever the format allows. Work that cannot be owned (the columns
of CSC, the parts of one huge row) is summed in private copies, which are added in a fixed order.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ust.formats.axes import Axis, Dimension, Interval, as_quotient
from ust.formats.dtypes import Array

from . import balance
from .problem import Problem
from .threads import threads_for

_TASKS_PER_THREAD = 4  # so that a thread that starts late is helped out
_TASK_WORK = 8_000
_MOST_TASKS = 4096
_ROW_COST = 4  # a row costs as much as this many entries
# A window that is summed into many times should stay near the core: in L1 if each visit adds a
# single term, as a diagonal's does, and otherwise in L2.
_DIAGONAL_WINDOW, _PANEL_WINDOW = 2**14, 2**18
# How many entries a row of the output needs for a private copy to pay: one in cache, and one not.
_WORTH_A_COPY, _WORTH_A_LARGE_COPY, _LARGE_COPY = 10, 35, 2**23
_WORTH_SHARING = 4096  # terms of a dense sum
_EVERYTHING = (0, 2**62)


class Task(NamedTuple):
    windows: dict[Axis, Interval]
    slices: dict[tuple[str, int], Interval]  # of positions, by operand and level
    private: bool = False  # adds to the window of the last task before it that is not private


@dataclass(frozen=True)
class Split:
    axis: Axis | None = None
    by_position: bool = False  # the root level is sparse, so it is sliced rather than windowed
    private: bool = False
    slots: bool = False  # the output has the driver's slots, so any share of the root owns its own
    filters: bool = False  # every task reads all the coordinates, to find its own
    long_rows: int | None = None  # the level that is sliced when one coordinate outweighs a task

    @property
    def windows(self) -> frozenset[Axis]:
        return frozenset([self.axis] if self.axis and not self.by_position else [])

    @property
    def sliced_levels(self) -> set[int]:
        return {k for k in (0 if self.by_position else None, self.long_rows) if k is not None}

    @property
    def reason(self) -> str:
        if self.private:
            return f"no level owns an output, so threads share `{self.axis}` and sum privately"
        if self.slots:
            return f"threads share `{self.axis}`, and own the slots under their part"
        if self.filters:
            return f"threads own windows of `{self.axis}`, and skip the entries outside"
        shared = ", and share the longest" * (self.long_rows is not None)
        return (
            f"threads own windows of `{self.axis}`, balanced by entries{shared}"
            if self.axis
            else "one task"
        )


def choose_split(problem: Problem, vector: Dimension | None) -> Split:
    """The choice holds for any size: only the number of tasks depends on the work."""
    if problem.tiles:
        return Split()
    if problem.driver is None and problem.assignment.reductions:
        return _dense_split(problem)
    owned = max(
        _owned(problem, vector),
        key=lambda split: problem.length(split.axis or Axis()),
        default=None,
    )
    if owned is not None:
        if problem.assignment.pattern:
            return owned
        rows = replace(owned, long_rows=_level_under_root(problem, owned))
        shares = rows.long_rows is not None and any(
            task.private for task in tasks(problem, rows, False)[0]
        )
        return rows if shares else owned
    if problem.driver is None or not problem.sparse.format.divides:
        return Split()
    by_position = not problem.sparse.format.levels[0].full
    if problem.assignment.pattern:
        return Split(problem.axes[0], by_position, slots=True)
    if (axis := _filtered_axis(problem)) is not None:
        return Split(axis, filters=True)
    return Split(problem.axes[0], by_position, private=True)


def _dense_split(problem: Problem) -> Split:
    """Threads divide the largest operand, so that each part of it is read once."""

    def merit(index: Dimension) -> tuple[float, bool, int]:
        having = (each for each in problem.accesses if index in each.indices)
        long_enough = problem.extents[index] >= (2 if problem.is_output(index) else _WORTH_SHARING)
        divided = long_enough * sum(map(problem.size, having))
        # Private sums take a copy of the output for each thread.
        copies = 0 if problem.is_output(index) else 64 * problem.size(problem.assignment.output)
        strides = (abs(problem.stride(e, index)) for e in problem.accesses if index in e.indices)
        return divided - copies, problem.is_output(index), min(strides)

    index = max(problem.extents, key=merit, default=None)
    if index is None or problem.is_output(index):
        return Split(index)
    return Split(index, private=True) if problem.extents[index] >= _WORTH_SHARING else Split()


def _spans_rows(problem: Problem, axis: Axis) -> bool:
    """Whether a window of this axis is a window of one output index."""
    return problem.is_output(axis) and isinstance(as_quotient(axis)[0], Dimension)


def _owned(problem: Problem, vector: Dimension | None) -> Iterator[Split]:
    """The ways to give each task a window of the output that no other task touches."""
    indices = problem.assignment.output.indices
    if problem.driver is None:
        # Threads that wrote parts of the same short rows would share cache lines.
        long = (
            index
            for index in indices
            if index != vector or len(indices) == 1 or problem.length(index) > 4096
        )
        yield from map(Split, long)
        return
    format = problem.sparse.format
    for k, axis in enumerate(problem.axes[:1] if problem.assignment.pattern else problem.axes):
        if _spans_rows(problem, axis) and (
            format.levels[k].full or (k == 0 and format.sorted_levels and format.divides)
        ):
            yield Split(axis, by_position=not format.levels[k].full)
    if problem.diagonal is not None and not problem.assignment.pattern:
        # A window of either of its terms bounds the loop along it
        yield from (Split(index) for index in indices if index in problem.diagonal.dimensions)


def _filtered_axis(problem: Problem) -> Axis | None:
    """A sorted sparse level along the output, if rereading it costs less than private copies."""
    output = problem.assignment.output
    large = problem.size(output) * problem.assignment.dtype.itemsize >= _LARGE_COPY
    worth_a_copy = problem.reuse(output) > (_WORTH_A_LARGE_COPY if large else _WORTH_A_COPY)
    if problem.width < 16 or worth_a_copy:
        return None
    format = problem.sparse.format
    sorted_axes = () if format.is_coded else problem.axes[: format.sorted_levels]
    return next((axis for axis in sorted_axes if _spans_rows(problem, axis)), None)


def _level_under_root(problem: Problem, split: Split) -> int | None:
    """The sparse level whose positions under one root coordinate can be shared out."""
    if problem.driver is None or split.axis != problem.axes[0] or problem.sparse.format.head:
        return None
    format = problem.sparse.format
    if format.is_coded:
        return None
    if format.groups(0):
        return 0
    is_sparse = len(format.levels) > 1 and not format.levels[1].full
    return 1 if is_sparse and not problem.is_output(problem.axes[1]) else None


def tasks(problem: Problem, split: Split, revisits: bool) -> tuple[list[Task], int]:
    """The tasks, and how many threads they are worth. `revisits` if the loops return to outputs."""
    axis, threads = split.axis, threads_for(problem.work)
    if axis is None:
        return [Task({}, {})], 1
    if split.slots:
        shares = _shares(problem, split, axis, threads)
        return [task._replace(private=False) for task in shares], threads
    if split.private:
        # A copy is cleared, read and added, so it must stand for a good many entries.
        threads = min(threads, 1 + int(problem.reuse(problem.assignment.output) / 2))
        return list(_shares(problem, split, axis, threads)), threads
    if split.filters:
        threads = min(threads, max(2, problem.width // 8))
        return list(_windows(problem, split, axis, threads)), threads
    each = min(_TASKS_PER_THREAD, max(1, int(problem.work / threads / _TASK_WORK)))
    if axis in problem.axes[1:] or (revisits and problem.driver is None):
        # The levels above choose a part of the dense operand, which every task has to fetch.
        each = 1
    pieces = max(
        threads * each if threads > 1 else 1,
        _cached_windows(problem, axis) if revisits and problem.driver else 1,
    )
    return list(_windows(problem, split, axis, pieces)), threads


def _cached_windows(problem: Problem, axis: Axis) -> int:
    """How many windows it takes for each to stay in cache."""
    nbytes = problem.size(problem.assignment.output) * problem.assignment.dtype.itemsize
    along_diagonals = problem.diagonal is not None and axis in problem.diagonal.dimensions
    k = len(problem.axes) - 1 if along_diagonals else problem.axes.index(axis)
    # Each task walks the levels above its axis again, which must stay the smaller part.
    affordable = problem.work / (16 * max(problem.sparse.positions(k - 1), 1))
    window = _DIAGONAL_WINDOW if along_diagonals else _PANEL_WINDOW
    return int(min(nbytes / window, affordable, _MOST_TASKS))


def _cost(problem: Problem, axis: Axis, coordinates: Array) -> Array:
    """The work before each coordinate of a level."""
    slots = balance.slots_before(problem.sparse, problem.axes.index(axis), coordinates)
    return slots + coordinates * float(_ROW_COST * as_quotient(axis)[1])


def _edges(problem: Problem, axis: Axis, pieces: int) -> list[int]:
    start, stop = problem.intervals[axis]
    if axis in problem.axes and pieces > 1:
        edges = balance.cuts(partial(_cost, problem, axis), start, stop, pieces)
        _, window = problem.interleaving or (1, 1)
        return [*sorted({edge - edge % window for edge in edges[:-1]}), stop]
    return balance.even_cuts(start, stop, pieces, grain=16 if stop > 16 * pieces else 1)


def _windows(problem: Problem, split: Split, axis: Axis, pieces: int) -> Iterator[Task]:
    (index, block), edges = as_quotient(axis), _edges(problem, axis, pieces)
    name = problem.driver.operand if problem.driver else ""
    roots = [_EVERYTHING] * len(edges)
    if len(edges) > 2 and split.sliced_levels:
        roots = list(pairwise(balance.root_positions(problem.sparse, np.array(edges)).tolist()))
    for (low, high), root in zip(pairwise(edges), roots):
        windows = {
            axis: (low, high),
            index: (low * block, min(high * block, problem.length(index))),
        }
        slices = {(name, k): _EVERYTHING if k else root for k in split.sliced_levels}
        if split.long_rows is None or high > low + 1 or pieces == 1:
            yield Task(windows, slices)
            continue
        before, after, total = _cost(problem, axis, np.array([low, high, edges[-1]]))
        ends = np.minimum(root, problem.sparse.positions(0))
        first, last = problem.sparse.descend(0, ends, split.long_rows + 1).tolist()
        parts = balance.even_cuts(first, last, round((after - before) / max(total, 1) * pieces))
        for n, part in enumerate(pairwise(parts)):
            yield Task(windows, {**slices, (name, split.long_rows): part}, private=n > 0)


def _shares(problem: Problem, split: Split, root: Axis, pieces: int) -> Iterator[Task]:
    if split.by_position:
        assert problem.driver is not None
        cuts = balance.even_cuts(0, problem.sparse.positions(0), pieces)
        for n, part in enumerate(pairwise(cuts)):
            yield Task({}, {(problem.driver.operand, 0): part}, private=n > 0)
    else:
        for n, part in enumerate(pairwise(_edges(problem, root, pieces))):
            yield Task({root: part}, {}, private=n > 0)
