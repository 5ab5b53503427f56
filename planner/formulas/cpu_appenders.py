"""An `Append` step on a CPU."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ust.codegen.cpu import launch
from ust.codegen.kernel.nodes import Kernel
from ust.codegen.lowering.appending import (
    LOG,
    LOG_WORDS,
    ROOM,
    ROOM_WORDS,
    TASK,
    WINDOWS,
    lower_appending,
)
from ust.codegen.lowering.finding import TABLE_ENTRY, table_name
from ust.codegen.lowering.handover import RESULT, STAGED, lower_collection, lower_fill
from ust.codegen.lowering.marks import LISTED, tier_size
from ust.codegen.stages import Place, Stage
from ust.codegen.target import host
from ust.formats.dtypes import INT64, Array, DType
from ust.formats.storage import Storage

from .. import memory
from ..threads import is_brief, threads_for
from .appenders import NARROW, REMEDY, Appender
from .lanes import vectorised
from .steps import Append

_SCRATCH = "scratch"
_STAGED_BYTES = 48 * 2**20  # with the workspaces, about what a thread keeps between calls
_TASK_WORK, _TASKS_PER_THREAD = 20_000, 16


class CpuAppender(Appender):
    """Threads append to their own scratch memory, from which the result is then collected."""

    def __init__(
        self, step: Append, storages: Mapping[str, Storage], entries: int = NARROW
    ) -> None:
        super().__init__(vectorised(step, storages, host()), storages, entries)
        self.threads = threads = threads_for(step.work / 4)
        each = min(_TASKS_PER_THREAD, max(1, int(step.work / threads / _TASK_WORK)))
        self.tasks = threads * each if threads > 1 else 1
        room = min(
            _STAGED_BYTES / threads / self.entry_bytes, 8 * step.most_entries + 2 * step.work + 64
        )
        self.room = np.zeros((threads, ROOM_WORDS), INT64)
        self.room[:, :2] = (np.arange(threads)[:, None] + [0, 1]) * int(room)
        self.staged, self.limits = int(self.room[:, 0].sum()), self.room[:, 1].tolist()
        self._balanced: tuple[object, Any] = None, None
        self.scalars["most_entries"] = memory.PHYSICAL // self.entry_bytes + int(self.room[-1, 1])
        self.scalars[TASK.name] = list(range(self.tasks))
        self.scratch_bytes = 0
        self.places: dict[str, Place] = {}
        self.clearing = self._reserve_workspaces(storages)
        capacity = int(self.room[-1, 1])
        for name, dtype in zip(self.columns, [*self.crd_types, step.dtype]):
            length = capacity * (math.prod(self.block) if name == "val" else 1)
            self._reserve(f"{STAGED}_{name}", length, dtype, rows=1)
        if self.scratch_bytes + self.parents * self.pos_type.itemsize > memory.PHYSICAL:
            raise memory.refusal(self.scratch_bytes + self.parents * 4, "the result's rows", REMEDY)

    @property
    def kernels(self) -> list[Kernel]:
        return [lower_appending(self.appending, True), lower_collection(self.type)]

    def _reserve(self, name: str, length: int, dtype: DType, rows: int, before: int = 0) -> int:
        """A row for each thread, with room for so many elements before its start."""
        stride = -(-(length + before) * dtype.itemsize // 128) * 128 // dtype.itemsize
        self.places[name] = Place(_SCRATCH, self.scratch_bytes // dtype.itemsize + before)
        self.scalars[f"{name}_stride"] = stride
        self.scratch_bytes += rows * stride * dtype.itemsize
        return stride

    def _reserve_workspaces(self, storages: Mapping[str, Storage]) -> list[Stage]:
        """The stages that set them up."""
        step, threads, stages = self.step, self.threads, []
        for name, k in sorted(step.schedule.tables):
            self._reserve(table_name(name, k), storages[name].bounds[k][1], TABLE_ENTRY, threads)
        size, tiers = step.extents.get(step.schedule.loops[-1].axis, 0), step.schedule.workspace  # type: ignore[call-overload]
        for tier in range(1 if step.schedule.drain else tiers):
            self._reserve(f"flags{tier}", tier_size(size, tier), memory.BYTE, threads)
        marks = bool(tiers and not step.schedule.drain)
        if marks:
            self._reserve("stamps", size, LISTED, threads, before=1)
        if self.scratch_bytes:
            stages.append(self._filling(0, self.scratch_bytes, memory.BYTE, 0))
        if tiers:
            ((reduction, dtype),) = step.assignment.reductions.items()
            length = threads * self._reserve("sums", size, dtype, threads)
            start, identity = self.places["sums"].offset, reduction.reducer.identity.value
            stages.append(self._filling(start, length, dtype, identity))
        for tier in range(tiers * marks):
            self._reserve(f"list{tier}", tier_size(size, tier), LISTED, threads)
        return stages

    def _filling(self, start: int, length: int, dtype: DType, value: complex) -> Stage:
        share = length // self.threads
        places = [Place(_SCRATCH, start + share * n) for n in range(self.threads)]
        kernel = lower_fill(dtype, value)
        return Stage(kernel, {"target": places}, {"length": share}, self.threads, self.threads)

    def _program(
        self, kernel: Kernel, inputs: Sequence[str], places: Mapping[str, Place], **scalars: int
    ) -> Callable[..., None]:
        names = [_SCRATCH, WINDOWS.name, LOG.name, *inputs]
        buffers = {name: Place(name) for name in names} | self.places | dict(places)
        stage = Stage(kernel, buffers, self.scalars | scalars, self.tasks, self.threads)
        stages = [*self.clearing * (ROOM.name in inputs), stage]
        return launch.prepare(stages, names, is_brief(self.step.work))

    @cached_property
    def _stage(self) -> Callable[..., None]:
        staged = {f"{RESULT}_{name}": self.places[f"{STAGED}_{name}"] for name in self.columns}
        inputs = [ROOM.name, self.outputs[0], *self.inputs]
        rows = {"room_by_task": 0, "room_by_thread": ROOM_WORDS}
        return self._program(self.kernels[0], inputs, staged, **rows)

    @cached_property
    def _collect(self) -> Callable[..., None]:
        return self._program(self.kernels[1], self.outputs, {})

    @cached_property
    def _redo(self) -> Callable[..., None]:
        inputs = [ROOM.name, *self.outputs, *self.inputs]
        return self._program(self.kernels[0], inputs, {}, room_by_task=2, room_by_thread=0)

    def _kept_windows(self, storages: Mapping[str, Storage]) -> Array:
        """Any windows give the same result, so a pattern need only seem to be the last one."""
        guide = storages[self.guide] if self.guide and self.tasks > 1 else None
        pattern = (id(guide.arrays[0]), guide.val.size) if guide else ()
        known, windows = self._balanced
        if pattern != known:
            windows = self._windows(storages, self.tasks, np)
            self._balanced = pattern, windows
        return windows

    def __call__(self, storages: Mapping[str, Storage], arrays: Sequence[Any]) -> Storage:
        self._check_size(storages)
        scratch, room = memory.scratch(self.scratch_bytes), self.room.copy()
        windows, log = self._kept_windows(storages), np.empty((self.tasks, LOG_WORDS), INT64)
        pos = np.zeros(self.parents + 1, self.pos_type)
        self._stage(scratch, windows, log, room, pos, *arrays)
        total, overflowed = -self.staged, False
        for thread, limit in enumerate(self.limits):
            total += (end := room.item(thread, 0))
            overflowed |= end > limit
        if total >= memory.PHYSICAL // self.entry_bytes:
            what = f"a result of at least {total:,} entries"
            raise memory.refusal(total * self.entry_bytes, what, REMEDY)
        if total > NARROW and self.pos_type != INT64:
            return CpuAppender(self.step, {**self._layouts, **storages}, total)(storages, arrays)
        columns = self._allocate(total, np)
        self._collect(scratch, windows, log, pos, *columns)
        if overflowed:
            stops = np.cumsum(counts := log[:, 1] - log[:, 0])
            windows = np.where(log[:, 1:2] <= log[:, 2:], 0, windows)  # those that are done
            room = np.stack([stops - counts, stops], axis=1)
            self._redo(scratch, windows, log, room, pos, *columns, *arrays)
        return self._result(pos, columns)
