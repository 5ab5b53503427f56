"""A pass on a CPU: a task for each thread, with buckets or a workspace of its own."""

import math
from itertools import pairwise

import numpy as np

from ust.codegen.cpu import launch
from ust.codegen.kernel.nodes import Kernel
from ust.codegen.lowering.workspace import tier_starts
from ust.codegen.stages import Place, Stage
from ust.formats.dtypes import INT64, Array, DType
from ust.formats.storage import Storage, level_sizes

from .. import balance, memory
from ..splits import Task
from ..threads import is_brief, threads_for
from .allocation import REMEDY
from .jobs import Job
from .passes import SOURCE, Pass

# How many times more it costs than in a product to bring in a thread. Those of a scatter write
# side by side, so they gain only once its output has outgrown their caches.
_START_UP, _SCATTER_START_UP = 8, 100


class CpuJob(Job):
    def __init__(self, step: Pass, source: Storage) -> None:
        entries = source.val.size  # each takes about a nanosecond
        threads = (
            threads_for(entries / (_SCATTER_START_UP if step.key else _START_UP))
            if step.grain
            else 1
        )
        # Each task's entries must pay for its buckets or its workspace.
        threads = min(threads, entries // max(step.private_size * (4 if step.key else 1), 1))
        self.tasks, self.brief = _tasks(step, source, max(threads, 1)), is_brief(entries)
        super().__init__(step, source, self.tasks)
        self.scalars["task"] = list(range(len(self.tasks)))

    def run(self) -> Storage:
        return self._scatter() if self.step.key else self.assemble()

    def _scatter(self) -> Storage:
        step, (histogram, scan, scatter) = self.step, self.step.kernels
        for n, (low, high) in enumerate(step.key_intervals):
            self.scalars[f"key_origin{n}"], self.scalars[f"key_size{n}"] = low, high - low
        self.scalars.update(buckets=step.private_size, tasks=len(self.tasks))
        cursors = self._private("cursors", step.private_size, step.cursor_type)
        if step.counts_flat:
            edges = self._slots()
            self.scalars.update(flat_start=edges[:-1], flat_stop=edges[1:])
        waiting, total = [self._stage(histogram)], self.source.val.size
        if not step.stream.keeps_every_slot:
            self._launch(waiting.pop())
            total = int(cursors.sum())
        result = self._allocate({self.format.run(self.format.tail - 1).start: total})
        scanning = Stage(scan, self.buffers | {"cursors": Place(cursors)}, self.scalars)
        self._launch(*waiting, scanning, self._stage(scatter))
        return result

    def _count(self, kernel: Kernel) -> Array:
        step, format = self.step, self.format
        counts = self._private("counts", format.tail + 1, INT64)
        self.buffers["counts"] = Place(counts)
        if step.workspace_depth:
            size, *block = level_sizes(format, self.source.shape)[format.tail - 1 :]
            *tiers, words = tier_starts(size, step.workspace_depth)
            self.scalars.update((f"tier{n}", start) for n, start in enumerate(tiers))
            self._private("marks", words, INT64)
            self._private("slots", size * math.prod(block), step.result.val.dtype)
        if step.copies_slots and (len(self.tasks) == 1 or self.tasks[0].slices):
            counts[:, :-1] = [[stop - start] for start, stop in pairwise(self._slots())]
        elif format.is_sparse:
            self._launch(self._stage(kernel))
        return counts

    def _slots(self) -> list[int]:
        """Where the tasks divide the source's values, from their slices of its root."""
        roots, depth = (
            (task.slices[SOURCE, 0][0] for task in self.tasks[1:]),
            len(self.source.indices),
        )
        return [
            0,
            *(int(self.source.descend(0, root, depth)) for root in roots),
            self.source.val.size,
        ]

    def _fill(self, kernel: Kernel, finish: Kernel, parents: int) -> None:
        self.scalars["chunk"] = parents
        self._launch(self._stage(kernel), Stage(finish, self.buffers, self.scalars))

    def _stage(self, kernel: Kernel) -> Stage:
        return Stage(kernel, self.buffers, self.scalars, len(self.tasks), len(self.tasks))

    def _launch(self, *stages: Stage) -> None:
        launch.prepare(stages, (), self.brief)()

    def _private(self, name: str, length: int, dtype: DType) -> Array:
        """A row of zeros for each task, on cache lines of its own."""
        count, padded = len(self.tasks), length + 128 // dtype.itemsize
        if (nbytes := count * padded * dtype.itemsize) > memory.PHYSICAL:
            raise memory.refusal(nbytes, f"the positions of {self.format}", REMEDY)
        rows = np.zeros((count, padded), dtype)
        self.buffers[name] = [Place(rows, padded * task) for task in range(count)]
        self.scalars[f"{name}_stride"] = padded
        return rows[:, :length]


def _tasks(step: Pass, source: Storage, pieces: int) -> list[Task]:
    """Windows of the first loop, with the root's positions in each where they are known."""
    format = source.format
    if not format.levels:
        return [Task({}, {})]
    axis, full = step.stream.schedule.loops[0].axis, format.levels[0].full
    if pieces == 1:
        return [Task({}, {} if full else {(SOURCE, 0): (0, source.positions(0))})]
    if not full and not step.keeps_together:
        edges = balance.even_cuts(0, source.positions(0), pieces)
        return [Task({}, {(SOURCE, 0): part}) for part in pairwise(edges)]
    (start, stop), k, grain = source.intervals[axis], format.axes.index(axis), step.grain or 1
    cuts = balance.cuts(lambda at: balance.slots_before(source, k, at), start, stop, pieces)
    inner = sorted({cut // grain * grain for cut in cuts[1:-1] if cut // grain * grain > start})
    tasks = [Task({axis: window} if full else {}, {}) for window in pairwise([start, *inner, stop])]
    if not (k or format.head):
        roots = balance.root_positions(source, np.array(inner, np.int64)).tolist()
        for task, part in zip(tasks, pairwise([0, *roots, source.positions(0)])):
            task.slices[SOURCE, 0] = part
    return tasks
