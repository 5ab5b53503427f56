"""One pass of a route over actual tensors: count, allocate exactly, and fill."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from ust.codegen.kernel.nodes import Kernel
from ust.codegen.lowering.operands import bound_arguments
from ust.formats.devices import module_of
from ust.formats.dtypes import Array
from ust.formats.storage import Storage, level_bounds

from .. import staging
from ..splits import Task
from .allocation import allocate, level_positions
from .passes import RESULT, SOURCE, Pass


class Job(ABC):
    def __init__(self, step: Pass, source: Storage, tasks: Sequence[Task]) -> None:
        self.step, self.source, self.format = step, source, step.result.format
        self.buffers, self.scalars = staging.arguments(
            {SOURCE: source}, self.source.intervals, tasks
        )
        self.scalars.update(bound_arguments(RESULT, level_bounds(self.format, self.source.shape)))

    @abstractmethod
    def _count(self, kernel: Kernel) -> Array:
        """The table of counts, with a row for each task."""

    @abstractmethod
    def _fill(self, kernel: Kernel, finish: Kernel, parents: int) -> None:
        """`parents` is the most that any level has."""

    def assemble(self) -> Storage:
        count, fill, finish = self.step.kernels
        counts = self._count(count)
        ends = counts.cumsum(axis=0)
        *totals, misfits = ends[-1].tolist()
        if misfits:
            raise ValueError(
                f"the tensor does not fit {self.format}: a singleton level holds one coordinate "
                "for each position above it; make the level above it nonunique, "
                "or use a compressed level"
            )
        counts[...] = ends - counts
        result = self._allocate(dict(enumerate(totals)))
        self._fill(fill, finish, max(self.positions[: self.format.tail], default=0))
        return result

    def _allocate(self, counts: Mapping[int, int]) -> Storage:
        step, shape = self.step, self.source.shape
        self.positions = level_positions(self.format, shape, counts)
        adds = step.stream.repeats and not step.key
        result = allocate(step.result, shape, self.positions, adds, module_of(self.source.val))
        buffers, scalars = staging.arguments({RESULT: result}, {}, [])
        self.buffers |= buffers
        self.scalars |= scalars
        self.scalars.update((f"parents{k}", count) for k, count in enumerate(self.positions))
        return result
