"""Validation at the speed of a product, for another library's arrays that each call must check.

A kernel finds the few facts that `validated` would go by. What it made of equal facts is known.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from ust.codegen.cpu import launch
from ust.codegen.lowering.survey import FACTS, SIZES, lower_survey
from ust.codegen.stages import Place, Stage
from ust.codegen.target import host
from ust.formats.dtypes import INT64, Array, DType
from ust.formats.format import TensorFormat
from ust.formats.levels import Compressed, Singleton
from ust.formats.storage import Storage, level_bounds
from ust.formats.validation import validated

from .threads import is_brief, on_change, threads_for

_INDEX_TYPES = (np.dtype(np.int32), INT64)
_ENTRY_COST = 0.1  # nanoseconds
_verdicts: dict[Hashable, TensorFormat] = {}


def quickly_validated(
    format: TensorFormat, shape: Iterable[Any], indices: Sequence[Mapping[str, Array]], val: Array
) -> Storage:
    """As `validated`, to which it leaves every fault and whatever is unusual."""
    shape = tuple(shape)
    facts = _surveyed(format, shape, indices, val)
    if (known := _verdicts.get(key := (format, val.dtype, facts))) is not None:
        return Storage(known, shape, tuple(indices), val)
    storage = validated(format, shape, indices, val)
    if facts is not None and val.dtype.isnative:
        _verdicts[key] = storage.format
    return storage


def _surveyed(
    format: TensorFormat, shape: tuple[int, ...], indices: Sequence[Mapping[str, Array]], val: Array
) -> tuple[bool, ...] | None:
    """For each level of the run, whether some entries are out of order, and whether some tie."""
    if (start := _run_start(format)) is None or type(val) is not np.ndarray or val.ndim != 1:
        return None
    pos, columns = indices[start]["pos"], [level["crd"] for level in indices[start:]]
    sizes, count = [size for _, size in level_bounds(format, shape)], len(val)
    parents, dtype = sizes[0] if start else 1, columns[0].dtype
    if pos.shape != (parents + 1,) or pos.dtype not in _INDEX_TYPES or dtype not in _INDEX_TYPES:
        return None
    for array in (pos, *columns, val):
        if not array.flags.carray or (array is not pos and array.shape != (count,)):
            return None
    if any(each.dtype != dtype for each in columns) or max(count, *shape) >= 2**31:
        return None
    if not count or pos.item(0) or pos.item(-1) != count:
        return None
    work = (count * len(columns) + 4 * parents) * _ENTRY_COST
    tasks = threads_for(work)
    table = np.empty((tasks, 1 + 2 * len(columns)), INT64)
    run = _program(pos.dtype, dtype, len(columns), tasks, is_brief(work))
    run(np.array([parents, count, *sizes[start:]], INT64), table, pos, *columns)
    faults, *counts = map(sum, zip(*table.tolist()))
    return None if faults else tuple(map(bool, counts))


@cache
def _run_start(format: TensorFormat) -> int | None:
    """If the format is a list of coordinates, whole or for each coordinate of one axis."""
    start = int(bool(format.levels) and format.levels[0].full)
    kinds = list(map(type, format.levels[start:]))
    is_list = kinds == [Compressed, *[Singleton] * (len(kinds) - 1)]
    return start if is_list and not format.head and not format.inverse.derived else None


@cache
def _program(pos: DType, crd: DType, columns: int, tasks: int, brief: bool) -> Callable[..., None]:
    kernel = lower_survey(pos, crd, columns, host().lanes(crd))
    inputs = [SIZES.name, FACTS.name, "pos", *(f"crd{k}" for k in range(columns))]
    scalars: dict[str, Any] = {"task": list(range(tasks)), "tasks": tasks}
    stage = Stage(kernel, {name: Place(name) for name in inputs}, scalars, tasks, tasks)
    return launch.prepare([stage], inputs, brief)


on_change.append(_program.cache_clear)
launch.on_forget.append(_program.cache_clear)
