"""An `Append` step on a GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

from ust.codegen.cuda import launch as gpu_launch
from ust.codegen.cuda.tasks import TASKS, for_each_task
from ust.codegen.kernel.nodes import Kernel
from ust.codegen.lowering.appending import (
    LOG,
    LOG_WORDS,
    ROOM,
    WINDOWS,
    lower_appending,
)
from ust.codegen.stages import Place, Stage
from ust.formats.devices import module_of
from ust.formats.dtypes import INT64, Array
from ust.formats.storage import Storage

from .. import memory
from .appenders import NARROW, Appender

_MOST_TASKS = 2**20


class GpuAppender(Appender):
    """A thread for each task counts its entries, and then stores them. The host waits between."""

    @property
    def kernels(self) -> list[Kernel]:
        return [for_each_task(lower_appending(self.appending, False), frozenset())]

    def __call__(self, storages: Mapping[str, Storage], arrays: Sequence[Any]) -> Storage:
        self._check_size(storages)
        first = next(each for each in storages.values() if each.format.is_sparse)
        cupy, (start, stop) = module_of(first.val), self.axis.interval(self.step.extents)
        tasks = max(1, min(stop - start, int(self.step.work) // 16, _MOST_TASKS))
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
        if total > NARROW and self.pos_type != INT64:
            return GpuAppender(self.step, {**self._layouts, **storages}, total)(storages, arrays)
        room[:, 0], room[:, 1] = stops - room[:, 0], stops
        run(columns := self._allocate(total, cupy))
        return self._result(pos, columns)
