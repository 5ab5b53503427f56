"""A pass on a CPU: a task for each thread, with buckets or a workspace of its own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ust.codegen.cpu import launch
from ust.codegen.lowering.operands import slice_names, window_names
from ust.codegen.lowering.workspace import tier_starts
from ust.codegen.stages import Late, Place, Stage
from ust.formats.dtypes import INT64, Array, DType
from ust.formats.storage import Storage, level_sizes

from .. import balance, memory, staging
from ..kept import Kept
from ..threads import is_brief, threads_for
from .allocation import REMEDY
from .passes import SOURCE, Pass

# How many times more it costs than in a product to bring in a thread. Those of a scatter write
# side by side, so they gain only once its output has outgrown their caches.
_START_UP, _SCATTER_START_UP = 8, 100
_jobs: Kept["_Job"] = Kept()


class _Division(NamedTuple):
    """Where each task starts, and the last one stops. A list that no kernel needs is empty."""

    tasks: int
    windows: Sequence[int] = ()  # along the first loop
    roots: Sequence[int] = ()  # among the root's positions


def run_on_cpu(step: Pass, source: Storage) -> Storage:
    arrays, entries = source.arrays, source.val.size  # each takes about a nanosecond
    tasks, windows, roots = division = _divided(step, source, entries)
    sizes = [each.shape for each in arrays] if source.format.is_coded else source.val.shape[1:]
    layout = *sizes, *[each.strides for each in arrays]
    key = step, layout, tasks, len(windows), len(roots), is_brief(entries), launch.manner()
    job = _jobs.get(key) or _jobs.add(
        key, (_Scatter if step.key else _Assembly)(step, source, division)
    )
    slots = [0, entries]
    if tasks > 1 and job.by_slots:
        slots[1:1] = [int(source.descend(0, root, len(source.indices))) for root in roots[1:-1]]
    return job.run([*arrays, *windows, *roots], slots)


class _Job(ABC):
    """It serves any source whose arrays are laid out alike: sizes are given in each call."""

    by_slots: bool  # whether it counts by where the tasks divide the source's values

    def __init__(self, step: Pass, source: Storage, division: _Division) -> None:
        self.step, self.tasks, self.allocator = step, division.tasks, step.allocator
        self.format, self.brief = step.result.format, is_brief(source.val.size)
        self.inputs = staging.array_names(SOURCE, source.format)
        self.scalars = staging.arguments({SOURCE: source}, source.intervals, [])[1]
        self.scalars |= self.allocator.scalars | {"task": list(range(self.tasks))}
        self.places: dict[str, Any] = {}
        if division.windows:
            self._take_edges(window_names(step.stream.schedule.loops[0].axis))
        if division.roots:
            self._take_edges(slice_names(SOURCE, 0))

    @abstractmethod
    def run(self, given: list[Any], slots: list[int]) -> Storage:
        """`given` has the source's arrays and the division's edges."""

    def _take_edges(self, names: tuple[str, str]) -> None:
        """Each task's start and stop come from the next inputs."""
        edges = [f"{names[0]}{task}" for task in range(self.tasks + 1)]
        self.scalars.update(zip(names, ([*map(Late, edges[:-1])], [*map(Late, edges[1:])])))
        self.inputs += edges

    def _take_rows(self, name: str, length: int, dtype: DType) -> Callable[[], Array]:
        """The next input has a row for each task, on cache lines of its own. This makes one."""
        padded = length + 128 // dtype.itemsize
        if (nbytes := self.tasks * padded * dtype.itemsize) > memory.PHYSICAL:
            raise memory.refusal(nbytes, f"the positions of {self.format}", REMEDY)
        self.places[name] = [Place(name, padded * task) for task in range(self.tasks)]
        self.scalars[f"{name}_stride"] = padded
        self.inputs.append(name)
        return partial(np.zeros, (self.tasks, padded), dtype)

    def _stage(self, n: int, divided: bool = True) -> Stage:
        """Of the pass's kernel number `n`."""
        tasks = self.tasks if divided else 1
        buffers = {name: Place(name) for name in (*self.inputs, *self.allocator.names)}
        return Stage(self.step.kernels[n], buffers | self.places, self.scalars, tasks, tasks)

    @cached_property
    def _count(self) -> Callable[..., None]:
        return launch.prepare([self._stage(0)], self.inputs, self.brief)


class _Scatter(_Job):
    def __init__(self, step: Pass, source: Storage, division: _Division) -> None:
        super().__init__(step, source, division)
        for n, (low, high) in enumerate(step.key_intervals):
            self.scalars[f"key_origin{n}"], self.scalars[f"key_size{n}"] = low, high - low
        self.scalars.update(buckets=step.private_size, tasks=self.tasks)
        self.by_slots, self.keeps_all = step.counts_flat, step.stream.keeps_every_slot
        if self.by_slots:
            self._take_edges(("flat_start", "flat_stop"))
        self.cursors = self._take_rows("cursors", step.private_size, step.cursor_type)
        stages = [self._stage(0), self._stage(1, divided=False), self._stage(2)]
        inputs = [*self.inputs, *self.allocator.names]
        self.fill = launch.prepare(stages[not self.keeps_all :], inputs, self.brief)

    def run(self, given: list[Any], slots: list[int]) -> Storage:
        cursors, total = self.cursors(), slots[-1]
        given += [*slots, cursors] if self.by_slots else [cursors]
        if not self.keeps_all:
            self._count(*given)
            total = int(cursors.sum())
        result, _ = self.allocator([total] * self.format.tail, False, np)
        self.fill(*given, *result.arrays)
        return result


class _Assembly(_Job):
    def __init__(self, step: Pass, source: Storage, division: _Division) -> None:
        super().__init__(step, source, division)
        format, self.adds = self.format, step.stream.repeats
        self.by_slots = step.copies_slots and (self.tasks == 1 or bool(division.roots))
        self.rows = [self._take_rows("counts", format.tail + 1, INT64)]
        del self.places["counts"]  # each task finds its own row
        if step.workspace_depth:
            size, *block = level_sizes(format, source.shape)[format.tail - 1 :]
            *tiers, words = tier_starts(size, step.workspace_depth)
            self.scalars.update((f"tier{n}", start) for n, start in enumerate(tiers))
            self.rows.append(self._take_rows("marks", words, INT64))
            slots = size * math.prod(block)
            self.rows.append(self._take_rows("slots", slots, step.result.val.dtype))
        parents = [f"parents{k}" for k in range(len(format.levels) + 1)]
        self.scalars |= {name: Late(name) for name in parents} | {"chunk": 2**62}
        stages = [self._stage(1), self._stage(2, divided=False)]
        inputs = [*self.inputs, *self.allocator.names, *parents]
        self.fill = launch.prepare(stages, inputs, self.brief)

    def run(self, given: list[Any], slots: list[int]) -> Storage:
        rows = [make() for make in self.rows]
        given += rows
        counts = rows[0][:, : self.format.tail + 1]
        if self.by_slots:
            counts[:, :-1] = [[stop - start] for start, stop in pairwise(slots)]
        elif self.format.is_sparse:
            self._count(*given)
        result, positions = self.allocator(self.step.settle(counts), self.adds, np)
        self.fill(*given, *result.arrays, *positions)
        return result


def _divided(step: Pass, source: Storage, entries: int) -> _Division:
    format, pieces = source.format, 1
    if step.grain and format.levels:
        pieces = threads_for(entries / (_SCATTER_START_UP if step.key else _START_UP))
        # Each task's entries must pay for its buckets or its workspace.
        pieces = min(pieces, entries // max(step.private_size * (4 if step.key else 1), 1))
    full = not format.levels or format.levels[0].full
    if pieces <= 1:
        return _Division(1, (), () if full else (0, source.positions(0)))
    if not full and not step.keeps_together:
        roots = balance.even_cuts(0, source.positions(0), pieces)
        return _Division(len(roots) - 1, (), roots)
    axis, grain = step.stream.schedule.loops[0].axis, step.grain or 1
    (start, stop), k = source.intervals[axis], format.axes.index(axis)
    cuts = balance.cuts(lambda at: balance.slots_before(source, k, at), start, stop, pieces)
    inner = sorted({cut // grain * grain for cut in cuts[1:-1] if cut // grain * grain > start})
    roots = []
    if not (k or format.head):
        found = balance.root_positions(source, np.array(inner, np.int64)).tolist()
        roots = [0, *found, source.positions(0)]
    return _Division(len(inner) + 1, [start, *inner, stop] if full else (), roots)
