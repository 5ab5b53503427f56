"""Encoding compressed levels as coded ones, and checking coded levels that came from outside."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ust.codegen.cpu import launch as cpu
from ust.codegen.cuda import launch as cuda
from ust.codegen.kernel.nodes import Kernel
from ust.codegen.lowering import coding
from ust.codegen.lowering.coding import CODED, PLAIN
from ust.codegen.stages import Place, Stage
from ust.formats.devices import module_of
from ust.formats.dtypes import INT64, Array
from ust.formats.format import TensorFormat
from ust.formats.levels import Coded
from ust.formats.levels.coded import offsets
from ust.formats.storage import Storage
from ust.formats.validation import with_width

from .. import balance, memory, staging
from ..threads import is_brief, threads_for
from .allocation import REMEDY


def encoded(plain: Storage, target: TensorFormat) -> Storage:
    """`plain` is sorted and unique, with a compressed level for each coded one of the target."""
    for k, level in enumerate(target.levels):
        if isinstance(level, Coded):
            plain = _encode(plain, k, level)
    return replace(plain, format=target)


def inspected(storage: Storage) -> Storage:
    """The storage, less any false claim of order that a coded level makes. Its arrays are valid."""
    levels = list(storage.format.levels)
    for k, level in enumerate(levels):
        if level.coded and not level.full and (parents := storage.positions(k - 1)):
            faults = module_of(storage.val).zeros(parents, np.uint8)
            _run(
                coding.lower_inspection(storage.type, k),
                {CODED: storage},
                {"faults": faults},
                parents,
            )
            worst = int(faults.max())
            if worst == coding.OUT_OF_RANGE:
                raise ValueError(
                    f"level {k} ({storage.format.axes[k]}: {level}): parent {int(faults.argmax())} "
                    f"has a coordinate that is out of range for shape {storage.shape}"
                )
            ordered = level.ordered and worst < coding.UNORDERED
            levels[k] = replace(level, unique=level.unique and not worst, ordered=ordered)
    return replace(storage, format=storage.format.with_levels(levels))


def _encode(plain: Storage, k: int, level: Coded) -> Storage:
    module, format, parents = module_of(plain.val), plain.format, plain.positions(k - 1)
    sizes = module.empty(parents, INT64)
    _run(coding.lower_sizes(plain.type, k, level), {PLAIN: plain}, {"sizes": sizes}, parents)
    if parents and int(sizes.min()) < 0:
        raise ValueError(
            f"the tensor does not fit level {k} ({format.axes[k]}: {level}): the entries "
            f"under position {int((sizes < 0).argmax())} of the level above break its rule"
        )
    # What moves with each child: its values, or else how many children it has in turn.
    last = k == format.tail - 1
    items = plain.val if last else module.diff(plain.indices[k + 1]["pos"])
    block = math.prod(items.shape[1:])
    _check_room(plain, level, level.least_positions(sizes) * block * items.itemsize)
    arrays, starts, positions = level.arrange(plain.coded_view(k, parents), sizes)
    _check_room(
        plain, level, positions * block * items.itemsize + sum(a.nbytes for a in arrays.values())
    )
    moved = module.zeros((positions, *items.shape[1:]), items.dtype)
    levels, indices = list(format.levels), list(plain.indices)
    levels[k], indices[k] = level, arrays
    coded = Storage(
        format.with_levels(levels), plain.shape, tuple(indices), moved if last else plain.val
    )
    kernel = coding.lower_encoding(
        plain.type, coded.type, k, starts.dtype, items.dtype, items.ndim > 1
    )
    _run(
        kernel,
        {PLAIN: plain, CODED: coded},
        {"starts": starts, "items": items, "moved": moved},
        parents,
        block=block,
    )
    indices[k] = {
        name: with_width(coded.format, k, name, array) for name, array in level.seal(arrays).items()
    }
    if not last:
        indices[k + 1] = {**indices[k + 1], "pos": offsets(moved).astype(items.dtype, copy=False)}
    return replace(coded, indices=tuple(indices))


def _check_room(plain: Storage, level: Coded, nbytes: int) -> None:
    if nbytes > memory.PHYSICAL and plain.device is None:  # a GPU's allocator refuses by itself
        raise memory.refusal(nbytes, f"the slots of {level} for shape {plain.shape}", REMEDY)


def _run(
    kernel: Kernel,
    tensors: Mapping[str, Storage],
    arrays: Mapping[str, Array],
    parents: int,
    **scalars: int,
) -> None:
    first = next(iter(tensors.values()))
    buffers, given = staging.arguments(tensors, {}, [])
    buffers |= {name: Place(array) for name, array in arrays.items()}
    given |= {**scalars, "parent_start": 0, "parent_stop": parents}
    if first.device is not None:
        stage = Stage(kernel, buffers, given, grid=(parents,))
        cuda.prepare([stage], (), first.device)(cuda.cupy().cuda.get_current_stream())
        return
    work = first.val.size + parents
    threads = threads_for(work / 16)
    starts, stops = map(list, zip(*pairwise(balance.even_cuts(0, parents, 4 * threads - 3))))
    given |= {"parent_start": starts, "parent_stop": stops}
    cpu.prepare([Stage(kernel, buffers, given, len(starts), threads)], (), is_brief(work))()
