"""Filling in a kernel's arguments from tensors and tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

from ust.codegen.lowering.operands import slice_names, storage_arguments, stride_name, window_names
from ust.codegen.stages import PerTask, Place, Stage
from ust.formats.axes import Axis
from ust.formats.dtypes import Array
from ust.formats.format import TensorFormat
from ust.formats.storage import Storage

from .splits import Task


def arguments(
    storages: Mapping[str, Storage],
    intervals: Mapping[Axis, tuple[int, int]],
    tasks: Sequence[Task],
) -> tuple[dict[str, PerTask[Place]], dict[str, Any]]:
    """An axis that the tasks do not bound keeps its whole interval."""
    buffers: dict[str, PerTask[Place]] = {}
    scalars: dict[str, Any] = {}
    for name, storage in storages.items():
        arrays, numbers = storage_arguments(name, storage)
        buffers.update(zip(arrays, map(Place, arrays.values())))
        scalars.update(numbers)
    for axis, interval in intervals.items():
        scalars.update(zip(window_names(axis), interval))
    for task in tasks[:1]:
        for axis in task.windows:
            scalars.update(
                zip(window_names(axis), map(list, zip(*(each.windows[axis] for each in tasks))))
            )
        for level in task.slices:
            scalars.update(
                zip(slice_names(*level), map(list, zip(*(each.slices[level] for each in tasks))))
            )
    return buffers, scalars


def array_names(name: str, format: TensorFormat) -> list[str]:
    """What kernels call a tensor's arrays, in the order of `Storage.arrays`."""
    kinds = (f"{kind}{k}" for k, level in enumerate(format.levels) for kind in level.arrays)
    return [f"{name}_{kind}" for kind in (*kinds, "val")]


def redirected(stage: Stage, name: str, destinations: Sequence[tuple[Place, Array]]) -> Stage:
    """A stage in which each task has its own place and strides for a dense operand."""
    arrays = [array for _, array in destinations]
    strides = {
        stride_name(f"{name}_val", axis): [
            array.strides[axis] // array.itemsize for array in arrays
        ]
        for axis in range(arrays[0].ndim)
    }
    buffers = {**stage.buffers, f"{name}_val": [place for place, _ in destinations]}
    return stage._replace(buffers=buffers, scalars={**stage.scalars, **strides})
