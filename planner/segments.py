"""Results made of a matrix's whole segments, which are written straight to their place."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from ust.codegen.cpu import launch
from ust.codegen.lowering.segments import PARENTS, SIZES, lower_moves, lower_places
from ust.codegen.stages import Place, Stage
from ust.codegen.target import host
from ust.formats.dtypes import INT64, Array, DType
from ust.formats.format import as_format
from ust.formats.storage import Storage

from . import kept, memory
from .recycling import empty
from .threads import is_brief, threads_for

# Matrices with a segment of entries for each row, and for each column.
SEGMENTED = (as_format("csr", 2), as_format("csc", 2))
_MOST = {np.dtype(np.int32): 2**31 - 1, INT64: 2**63 - 1}
_TASKS_PER_THREAD = 8
_ENTRY_COST, _SEGMENT_COST = 0.3, 2  # nanoseconds
_INPUTS = [SIZES.name, PARENTS.name, "places", "pos", "crd", "val", "out_crd", "out_val"]


def selected(source: Storage, parents: Array) -> Storage | None:
    """The segments of these parents, which are in range. None if it takes the general way."""
    if not _is_movable(source):
        return None
    pos, crd, val = _arrays(source)
    parents = np.ascontiguousarray(parents, INT64)
    sizes, places = np.array([len(parents), 0, 0], INT64), np.empty(len(parents) + 1, pos.dtype)
    _placing(pos.dtype)(sizes, parents, places, pos)
    if (columns := _allocated(sizes.item(2), pos.dtype, val.dtype)) is None:
        return None
    run = _program(pos.dtype, val.dtype, True, len(parents), len(columns[0]))
    run(sizes, parents, places, pos, crd, val, *columns)
    root = SEGMENTED.index(source.format)
    shape = (*source.shape[:root], len(parents), *source.shape[root + 1 :])
    return Storage(source.format, shape, ({}, {"pos": places, "crd": columns[0]}), columns[1])


def abreast(
    sources: Sequence[Storage], shifts: Sequence[int], shape: tuple[int, ...]
) -> Storage | None:
    """Each parent's segments from all the sources in turn, with their coordinates shifted."""
    kinds = {(each.format, each.arrays[0].dtype, each.val.dtype) for each in sources}
    (format, index, value), *others = kinds
    if others or not all(map(_is_movable, sources)) or max(shape) > _MOST[index]:
        return None
    if (columns := _allocated(sum(len(each.val) for each in sources), index, value)) is None:
        return None
    starts = reduce(np.add, (_arrays(each)[0] for each in sources), index.type(0))
    places = starts[:-1].copy()
    for source, shift in zip(sources, shifts):
        pos, crd, val = _arrays(source)
        sizes = np.array([len(places), shift], INT64)
        run = _program(index, value, False, len(places), len(val))
        run(sizes, sizes, places, pos, crd, val, *columns)
        places += pos[1:] - pos[:-1]
    return Storage(format, shape, ({}, {"pos": starts, "crd": columns[0]}), columns[1])


def _arrays(source: Storage) -> tuple[Array, Array, Array]:
    return source.indices[1]["pos"], source.indices[1]["crd"], source.val


def _is_movable(source: Storage) -> bool:
    if source.format not in SEGMENTED or source.device is not None:
        return False
    pos, crd, _ = arrays = _arrays(source)
    return pos.dtype == crd.dtype in _MOST and all(each.flags.c_contiguous for each in arrays)


def _allocated(count: int, index: DType, value: DType) -> tuple[Array, Array] | None:
    if (nbytes := count * (index.itemsize + value.itemsize)) > memory.PHYSICAL:
        raise memory.refusal(nbytes, f"a result of {count:,} entries", "take a part at a time")
    return None if count > _MOST[index] else (empty(count, index), empty(count, value))


def _program(
    index: DType, value: DType, listed: bool, segments: int, entries: int
) -> Callable[..., None]:
    work = entries * _ENTRY_COST + segments * _SEGMENT_COST
    return _moving(index, value, listed, threads_for(work), is_brief(work), launch.manner())


@cache
def _placing(index: DType) -> Callable[..., None]:
    stage = Stage(lower_places(index), {name: Place(name) for name in _INPUTS}, {})
    return launch.prepare([stage], _INPUTS[:4], True)


@cache
def _moving(
    index: DType, value: DType, listed: bool, threads: int, brief: bool, manner: Hashable
) -> Callable[..., None]:
    cpu, tasks = host(), 1 if threads == 1 else threads * _TASKS_PER_THREAD
    has_masks = value.kind in "iuf" and value.itemsize >= 4 and cpu.masks(index)
    lanes = min(map(cpu.lanes, (index, value))) if has_masks else 1
    scalars: dict[str, Any] = {"task": list(range(tasks)), "tasks": tasks}
    buffers = {name: Place(name) for name in _INPUTS}
    stage = Stage(lower_moves(index, value, lanes, listed), buffers, scalars, tasks, threads)
    return launch.prepare([stage], _INPUTS, brief)


kept.on_forget.extend([_placing.cache_clear, _moving.cache_clear])
