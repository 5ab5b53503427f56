"""Validation at the speed of a product, for another library's arrays that each call must check.

A kernel finds the few facts that `validated` would go by, so equal facts have an equal verdict.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ust.codegen.cpu import launch
from ust.codegen.lowering.survey import FACTS, lower_summary, lower_survey
from ust.codegen.stages import Late, Place, Stage
from ust.codegen.target import host
from ust.formats.dtypes import INT64
from ust.formats.storage import Storage

from .threads import is_brief, threads_for

MOST_ENTRIES = 2**31 - 1  # that the kernel can count
FAULTY = 1  # a bit of the facts
_INDEX_TYPES = {np.dtype(np.int32), INT64}
_ENTRY_COST = 0.1  # nanoseconds
_CACHED_ENTRIES = 2**16  # a task reads its entries twice


def survey_for(storage: Storage) -> Callable[[int, Sequence[Any]], int] | None:
    """For a list of coordinates, whole or for each coordinate of a root. None if it is unusual.

    The function takes the number of entries, and the index arrays, of any tensor that is laid out
    as this one. It gives their facts as bits.
    """
    pos, *columns, val = storage.arrays
    parents, extents = len(pos) - 1, [size for _, size in storage.bounds[-len(columns) :]]
    width, dtype = len(columns), columns[0].dtype
    if not {pos.dtype, dtype} <= _INDEX_TYPES or any(each.dtype != dtype for each in columns):
        return None
    if max(extents) >= 2**31 or 2 * width >= 63:  # too many for an index, or for the bits
        return None
    work = (len(val) * len(columns) + 4 * parents) * _ENTRY_COST
    threads = threads_for(work)
    tasks = max(threads, len(val) // _CACHED_ENTRIES)
    inputs = ["count", FACTS.name, "pos", *(f"crd{k}" for k in range(width))]
    buffers = {name: Place(name) for name in inputs[1:]}
    scalars: dict[str, Any] = {"task": list(range(tasks)), "tasks": tasks, "parents": parents}
    scalars |= {"count": Late("count"), **{f"extent{k}": n for k, n in enumerate(extents)}}
    kernel = lower_survey(pos.dtype, dtype, width, host().lanes(dtype))
    stages = [
        Stage(kernel, buffers, scalars, tasks, threads),
        Stage(lower_summary(width), buffers, scalars),
    ]
    run, words = launch.prepare(stages, inputs, is_brief(work)), tasks * (1 + 2 * width)

    def survey(count: int, indices: Sequence[Any]) -> int:
        run(count, facts := np.empty(words, INT64), *indices)
        return facts.item(0)

    return survey
