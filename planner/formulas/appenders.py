"""Running an `Append` step. An appender serves any patterns whose arrays are laid out alike."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ust.codegen.expression import Access
from ust.codegen.kernel.nodes import Kernel
from ust.codegen.lowering.appending import (
    Appending,
)
from ust.codegen.lowering.handover import RESULT, STAGED
from ust.codegen.lowering.operands import (
    Typing,
    bound_arguments,
    storage_arguments,
    stride_name,
    window_names,
)
from ust.codegen.support import support
from ust.formats.dtypes import INT64, Array
from ust.formats.inverse import invert
from ust.formats.storage import Storage, level_bounds, val_shape

from .. import balance, memory, recycling
from ..conversions.allocation import result_type
from ..staging import array_names
from .steps import Append

NARROW = 2**31 - 2  # entries that 32-bit positions can count
REMEDY = "restrict it with a mask, or compute a part at a time"


class Appender(ABC):
    def __init__(
        self, step: Append, storages: Mapping[str, Storage], entries: int = NARROW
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
                raise memory.refusal(nbytes, f"a result of at least {least:,} entries", REMEDY)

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
