"""Running an `Append` step. An appender serves any patterns whose arrays are laid out alike."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ust.codegen.cpu import launch
from ust.codegen.cuda import launch as gpu_launch
from ust.codegen.cuda.tasks import TASKS, for_each_task
from ust.codegen.expression import Access
from ust.codegen.kernel.nodes import Kernel
from ust.codegen.lowering.appending import (
    LOG,
    LOG_WORDS,
    ROOM,
    ROOM_WORDS,
    TASK,
    WINDOWS,
    Appending,
    lower_appending,
)
from ust.codegen.lowering.finding import TABLE_ENTRY, table_name
from ust.codegen.lowering.handover import RESULT, STAGED, lower_collection, lower_fill
from ust.codegen.lowering.marks import LISTED, tier_size
from ust.codegen.lowering.operands import (
    Typing,
    bound_arguments,
    storage_arguments,
    stride_name,
    window_names,
)
from ust.codegen.stages import Place, Stage
from ust.codegen.support import support
from ust.codegen.target import host
from ust.formats.devices import module_of
from ust.formats.dtypes import INT64, Array, DType
from ust.formats.inverse import invert
from ust.formats.storage import Storage, level_bounds, val_shape

from .. import balance, memory, recycling
from ..conversions.allocation import result_type
from ..staging import array_names
from ..threads import is_brief, threads_for
from .appends import vectorised
from .steps import Append

_SCRATCH = "scratch"
_STAGED_BYTES = 48 * 2**20  # with the workspaces, about what a thread keeps between calls
_TASK_WORK, _TASKS_PER_THREAD = 20_000, 16
_MOST_GPU_TASKS = 2**20
_NARROW = 2**31 - 2  # entries that 32-bit positions can count
_REMEDY = "restrict it with a mask, or compute a part at a time"


class Appender(ABC):
    def __init__(
        self, step: Append, storages: Mapping[str, Storage], entries: int = _NARROW
    ) -> None:
        self.step, self.format = step, step.format
        # What a wider appender needs of the dense operands. Each call brings the sparse ones.
        self._layouts: dict[str, Any] = {
            name: memory.without_values(each) if each.format.is_strided else None
            for name, each in storages.items()
        }
        widths = (8 * a.itemsize for each in storages.values() for a in each.arrays[:-1])
        self.type = result_type(self.format, step.shape, step.dtype, entries, max([32, *widths]))
        typing = Typing(tuple((name, each.type) for name, each in storages.items()), step.followers)
        output = replace(step.assignment.output, operand=RESULT)
        moved = step.placement.coordinates if step.placement else ()
        assignment = replace(step.assignment, output=output)
        self.appending = Appending(assignment, typing, step.schedule, self.type, step.prunes, moved)
        self.run = self.format.run(self.format.tail - 1)
        bounds = level_bounds(self.format, step.shape)
        self.parents = math.prod(size for _, size in bounds[: self.run.start])
        self.block = val_shape(self.format, step.shape, 0)[1:]
        self.pos_type = self.type.indices[self.run.start][0].dtype
        self.crd_types = [self.type.indices[k][-1].dtype for k in self.run]
        self.columns = [*(f"crd{k}" for k in self.run), "val"]
        self.entry_bytes = sum(each.itemsize for each in self.crd_types)
        self.entry_bytes += math.prod(self.block) * step.dtype.itemsize
        self.inputs = [
            each for name in storages for each in array_names(name, storages[name].format)
        ]
        self.scalars: dict[str, Any] = {}
        for name, storage in storages.items():
            self.scalars |= storage_arguments(name, storage)[1]
        self.scalars |= bound_arguments(RESULT, bounds) | bound_arguments(STAGED, bounds)
        strides = memory.layout((1, *self.block), step.dtype, range(1 + len(self.block))).strides
        for axis, stride in enumerate(strides):
            self.scalars[stride_name(f"{RESULT}_val", axis)] = stride // step.dtype.itemsize
        self._bound_axes(storages)
        self._outer_products = list(_outer_products(step, storages))
        self.outputs = [f"{RESULT}_{name}" for name in (f"pos{self.run.start}", *self.columns)]

    def _bound_axes(self, storages: Mapping[str, Storage]) -> None:
        extents, self.axis = self.step.extents, self.step.schedule.loops[0].axis
        axes, self.guide = list(extents), None
        for access in self.appending.operands:
            format = storages[access.operand].format
            axes += invert(access.indices, own := format.axes_over(access.indices)).forms  # type: ignore[arg-type]
            if self.guide is None and format.is_sparse and own[0] == self.axis and not format.head:
                self.guide = access.operand  # whose entries the tasks share equally
        for axis in axes:
            self.scalars.update(zip(window_names(axis), axis.interval(extents)))

    @property
    @abstractmethod
    def kernels(self) -> list[Kernel]: ...

    @abstractmethod
    def __call__(self, storages: Mapping[str, Storage], arrays: Sequence[Any]) -> Storage:
        """`storages` are the sparse operands, and `arrays` those of all operands, in order."""

    def _check_size(self, storages: Mapping[str, Storage]) -> None:
        """Counting the entries of an outer product would take minutes."""
        for names, copies in self._outer_products:
            least = copies * math.prod(storages[name].val.size for name in names)
            if (nbytes := least * self.step.dtype.itemsize) > memory.PHYSICAL:
                raise memory.refusal(nbytes, f"a result of at least {least:,} entries", _REMEDY)

    def _allocate(self, total: int, module: Any) -> list[Array]:
        empty = recycling.empty_of(module)
        columns = [empty(total, dtype) for dtype in self.crd_types]
        return [*columns, empty((total, *self.block), self.step.dtype)]

    def _result(self, pos: Array, columns: Sequence[Array]) -> Storage:
        levels: list[dict[str, Array]] = [{} for _ in self.format.levels]
        levels[self.run.start]["pos"] = pos
        for k, crd in zip(self.run, columns):
            levels[k]["crd"] = crd
        if not self.run.start:
            pos[1] = len(columns[0])
        return Storage(self.format, self.step.shape, tuple(levels), columns[-1])

    def _windows(self, storages: Mapping[str, Storage], tasks: int, module: Any) -> Array:
        """A row for each task."""
        start, stop = self.axis.interval(self.step.extents)
        windows = module.empty((tasks, 2), INT64)
        windows[0, 0], windows[-1, 1] = start, stop
        if tasks > 1:
            guide = storages[self.guide] if self.guide else None
            windows[1:, 0] = windows[:-1, 1] = balance.rough_cuts(guide, start, stop, tasks, module)
        return windows


def _outer_products(
    step: Append, storages: Mapping[str, Storage]
) -> Iterator[tuple[list[str], int]]:
    """Operands that share no index, so that all their entries meet; and how many times."""
    value = step.assignment.value
    if step.prunes or step.assignment.reductions:
        return
    sparse = {name for name, each in storages.items() if each.format.is_sparse}
    for sources in support(value, sparse):
        names = [each.operand for each in sources if isinstance(each, Access)]
        indices = [index for each in sources for index in each.free]
        copies = math.prod(step.extents[index] for index in value.free if index not in indices)
        is_full = not any(storages[name].format.is_coded for name in names)
        if is_full and len(set(indices)) == len(indices) and (len(names) > 1 or copies > 1):
            yield names, copies


class CpuAppender(Appender):
    """Threads append to their own scratch memory, from which the result is then collected."""

    def __init__(
        self, step: Append, storages: Mapping[str, Storage], entries: int = _NARROW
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
        self._whole = self._windows(storages, 1, np)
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
            raise memory.refusal(
                self.scratch_bytes + self.parents * 4, "the result's rows", _REMEDY
            )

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
        for tier in range((tiers + 1) * marks):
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

    def __call__(self, storages: Mapping[str, Storage], arrays: Sequence[Any]) -> Storage:
        self._check_size(storages)
        scratch, room = memory.scratch(self.scratch_bytes), self.room.copy()
        windows = self._whole if self.tasks == 1 else self._windows(storages, self.tasks, np)
        log, pos = (
            np.empty((self.tasks, LOG_WORDS), INT64),
            np.zeros(self.parents + 1, self.pos_type),
        )
        self._stage(scratch, windows, log, room, pos, *arrays)
        total, overflowed = -self.staged, False
        for thread, limit in enumerate(self.limits):
            total += (end := room.item(thread, 0))
            overflowed |= end > limit
        if total >= memory.PHYSICAL // self.entry_bytes:
            what = f"a result of at least {total:,} entries"
            raise memory.refusal(total * self.entry_bytes, what, _REMEDY)
        if total > _NARROW and self.pos_type != INT64:
            return CpuAppender(self.step, {**self._layouts, **storages}, total)(storages, arrays)
        columns = self._allocate(total, np)
        self._collect(scratch, windows, log, pos, *columns)
        if overflowed:
            stops = np.cumsum(counts := log[:, 1] - log[:, 0])
            windows = np.where(log[:, 1:2] <= log[:, 2:], 0, windows)  # those that are done
            room = np.stack([stops - counts, stops], axis=1)
            self._redo(scratch, windows, log, room, pos, *columns, *arrays)
        return self._result(pos, columns)


class GpuAppender(Appender):
    """A thread for each task counts its entries, and then stores them. The host waits between."""

    @property
    def kernels(self) -> list[Kernel]:
        return [for_each_task(lower_appending(self.appending, False), frozenset())]

    def __call__(self, storages: Mapping[str, Storage], arrays: Sequence[Any]) -> Storage:
        self._check_size(storages)
        first = next(each for each in storages.values() if each.format.is_sparse)
        cupy, (start, stop) = module_of(first.val), self.axis.interval(self.step.extents)
        tasks = max(1, min(stop - start, int(self.step.work) // 16, _MOST_GPU_TASKS))
        windows, room = self._windows(storages, tasks, cupy), cupy.zeros((tasks, 2), INT64)
        log, pos = (
            cupy.empty((tasks, LOG_WORDS), INT64),
            cupy.zeros(self.parents + 1, self.pos_type),
        )
        names = [WINDOWS.name, LOG.name, ROOM.name, *self.outputs, *self.inputs]
        scalars = {"room_by_task": 2, "most_entries": 2**62, TASKS.name: tasks}
        buffers = {name: Place(name) for name in names}
        stage = Stage(self.kernels[0], buffers, self.scalars | scalars, grid=(tasks,))
        program = gpu_launch.prepare([stage], names, first.device or 0)

        def run(columns: Sequence[Array]) -> None:
            given = map(memory.argument, (windows, log, room, pos, *columns, *arrays))
            program(cupy.cuda.get_current_stream(), *given)

        run(self._allocate(0, cupy))
        stops = room[:, 0].cumsum()
        total = int(stops[-1])
        if total > _NARROW and self.pos_type != INT64:
            return GpuAppender(self.step, {**self._layouts, **storages}, total)(storages, arrays)
        room[:, 0], room[:, 1] = stops - room[:, 0], stops
        run(columns := self._allocate(total, cupy))
        return self._result(pos, columns)
