"""A pass on a GPU: the CPU's kernels, with a thread for each of many small tasks.

It runs on CuPy's current device and stream, and waits once, to learn the size of the result.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ust.codegen.cuda import launch
from ust.codegen.cuda.tasks import TASKS, for_each_task, table
from ust.codegen.kernel.nodes import Kernel
from ust.codegen.lowering.assembly import lower_finish
from ust.codegen.lowering.operands import slice_names, window_names
from ust.codegen.stages import Place, Stage
from ust.formats.dtypes import INT64, Array
from ust.formats.storage import Storage

from .. import staging
from .passes import SOURCE, Pass

_TASK_ENTRIES = 16
_MOST_TASKS = 2**20
_CHUNK = 256  # parents that one thread finishes


class GpuJob:
    def __init__(self, step: Pass, source: Storage) -> None:
        self.step, self.source, self.format = step, source, step.result.format
        self.buffers, self.scalars = staging.arguments({SOURCE: source}, source.intervals, [])
        self.cupy, self.tasks = launch.cupy(), 1
        self.tabled: set[str] = set()
        self.resumes: Array | None = None  # whether each later task starts in the middle of a run
        if self.source.format.levels and self.source.format.divides:
            pieces = min(source.val.size // _TASK_ENTRIES + 1, _MOST_TASKS) if step.grain else 1
            self._divide(pieces)

    def run(self) -> Storage:
        result = self._assemble()
        if not self.step.then_sorts or not result.val.size:
            return result
        columns = [level["crd"] for level in result.indices]
        order = self._order(columns[: self.step.then_sorts])
        indices = tuple(
            {**level, "crd": column[order]} for level, column in zip(result.indices, columns)
        )
        return replace(result, indices=indices, val=result.val[order])

    def _order(self, columns: Sequence[Array]) -> Array:
        """A stable sort: by radix if one key holds all the columns, and else by comparisons."""
        intervals = [axis.interval(self.step.extents) for axis in self.format.axes[: len(columns)]]
        if math.prod(high - low for low, high in intervals) >= 2**63:
            keys = [column.astype(INT64) for column in reversed(columns)]
            return self.cupy.lexsort(self.cupy.stack(keys))
        key = self.cupy.zeros(len(columns[0]), INT64)
        for column, (low, high) in zip(columns, intervals):
            key *= high - low
            key += column.astype(INT64) - low
        return self.cupy.argsort(key, kind="stable")

    def _divide(self, pieces: int) -> None:
        cupy, grain, source = self.cupy, self.step.grain or 1, self.source
        axis, root = self.step.stream.schedule.loops[0].axis, source.format.levels[0]
        start, stop = source.intervals[axis] if root.full else (0, source.positions(0))
        size = max(1, -((start - stop) // pieces // grain)) * grain
        first = start // grain * grain
        self.tasks = max(1, -((first - stop) // size)) if self.step.grain else 1
        cuts = first + cupy.arange(1, self.tasks) * size
        if root.full:
            self._tabulate(window_names(axis), start, cuts, stop)
            return
        column = root.coordinate(source.view(0), slice(None))
        if self._can_cut_runs():
            self.resumes = column[cuts] == column[cuts - 1]
        elif self.step.keeps_together:
            coordinates = column[cuts].astype(INT64) // grain * grain
            cuts = cupy.searchsorted(column.astype(INT64), coordinates)
        self._tabulate(slice_names(SOURCE, 0), 0, cuts, len(column))

    def _can_cut_runs(self) -> bool:
        """Whether tasks can share a position of the result's root, such as one long diagonal.

        That takes a list of distinct entries, and no sparse level below the root to be closed.
        """
        stream, source, target = self.step.stream, self.source.format, self.format
        listed = source.is_flat and stream.keeps_every_slot
        if not (self.step.keeps_together and listed and not stream.repeats and target.tail == 1):
            return False
        same_root = source.axes_over(target.dimensions)[0] == target.axes[0]
        return same_root and len(source.run(0)) == source.tail and target.levels[0].branches

    def _tabulate(self, names: tuple[str, str], start: int, cuts: Array, stop: int) -> None:
        edges = self.cupy.empty(self.tasks + 1, INT64)
        edges[0], edges[1:-1], edges[-1] = start, cuts, stop
        self.tabled.update(names)
        self.buffers.update((table(name).name, Place(edges, n)) for n, name in enumerate(names))

    def _assemble(self) -> Storage:
        step, (count, fill, finish) = self.step, self.step.kernels
        self.scalars |= step.allocator.scalars
        totals = step.settle(counts := self._count(count))
        if self.resumes is not None:
            counts[1:, 0] -= self.resumes  # a task's first entry steps onto that position again
        result, positions = step.allocator(totals, step.stream.repeats, self.cupy)
        self.buffers.update(zip(step.allocator.names, map(Place, result.arrays)))
        self.scalars.update((f"parents{k}", count) for k, count in enumerate(positions))
        self._launch(fill, self.tasks)
        self._finish(finish, max(positions[: self.format.tail], default=0))
        return result

    def _count(self, kernel: Kernel) -> Array:
        counts = self.cupy.zeros((self.tasks, self.format.tail + 1), INT64)
        self.buffers["counts"], self.scalars["counts_stride"] = Place(counts), counts.shape[1]
        if self.format.is_sparse:
            self._launch(kernel, self.tasks)
        if self.resumes is not None:
            counts[1:, 0] -= self.resumes  # the task before has counted that position
        return counts

    def _finish(self, finish: Kernel, parents: int) -> None:
        """`parents` is the most that any level has."""
        chunks = parents // _CHUNK + 1
        self._launch(finish, chunks, chunk=_CHUNK)
        if chunks > 1:
            self._launch(lower_finish(self.step.stream, self.step.result, _CHUNK), 1, chunk=chunks)
            self._launch(finish, chunks, chunk=_CHUNK)

    def _launch(self, kernel: Kernel, tasks: int, **scalars: int) -> None:
        given = {**self.scalars, **scalars, TASKS.name: tasks}
        spread = for_each_task(kernel, frozenset(self.tabled))
        stage = Stage(spread, self.buffers, given, grid=(tasks,))
        launch.prepare([stage], (), self.source.device or 0)(self.cupy.cuda.get_current_stream())
