"""The arrays of a new tensor: their types, room for them, and their division into batches."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ust.formats.axes import Remainder
from ust.formats.devices import module_of
from ust.formats.dtypes import Array, DType, holds, index_type, narrowest_index_type
from ust.formats.format import TensorFormat
from ust.formats.storage import (
    ArrayType,
    Storage,
    StorageType,
    level_bounds,
    level_sizes,
    val_shape,
)
from ust.formats.validation import check_width, with_width

from .. import memory

REMEDY = "choose a format whose long axes are compressed, such as coo"


def result_type(
    format: TensorFormat, shape: tuple[int, ...], dtype: DType, entries: int, bits: int
) -> StorageType:
    """Indices have the width that the format spells out, or else `bits` unless they need more."""
    extents, indices = dict(zip(format.dimensions, shape)), []
    for axis, level in zip(format.axes, format.levels):
        low, high = axis.interval(extents)
        types = {
            "pos": narrowest_index_type(0, entries + 1, max(bits, 32)),
            "crd": narrowest_index_type(low, high + 1, bits),  # SciPy wants room for the extent
        }
        if isinstance(axis, Remainder):
            types["crd"] = narrowest_index_type(low, high)
        for name, width in level.widths.items():
            types[name] = index_type(width, name == "crd" and axis.signed)
        indices.append(tuple(ArrayType.plain(types[name], 1) for name in level.arrays))
    val = ArrayType.plain(dtype, len(val_shape(format, shape, 0)))
    return StorageType(format, tuple(indices), val, format.inverse.overhanging(extents))


@lru_cache(maxsize=1024)
def fits_axes(format: TensorFormat, shape: tuple[int, ...]) -> bool:
    """Whether every `crd` of a width that is spelled out can hold its whole axis."""
    return all(
        holds(index_type(level.crd_bits, axis.signed), origin, origin + size)
        for axis, level, (origin, size) in zip(
            format.axes, format.levels, level_bounds(format, shape)
        )
        if level.crd_bits
    )


def narrowed(wide: Storage, format: TensorFormat) -> Storage:
    indices = tuple(
        {name: with_width(format, k, name, array) for name, array in level.items()}
        for k, level in enumerate(wide.indices)
    )
    return Storage(format, wide.shape, indices, wide.val)


def level_positions(
    format: TensorFormat, shape: tuple[int, ...], counts: Mapping[int, int]
) -> list[int]:
    """The positions above each level, and then in the last. `counts` are of sparse runs."""
    positions = [1]
    for k, (level, (_, size)) in enumerate(zip(format.levels, level_bounds(format, shape))):
        positions.append(
            positions[-1] * size if level.full else counts[k] if level.branches else positions[-1]
        )
    return positions


def allocate(
    type: StorageType, shape: tuple[int, ...], positions: Sequence[int], zeroed: bool, module: Any
) -> Storage:
    """`module` is NumPy or CuPy."""
    format, dtype = type.format, type.val.dtype
    wanted: list[dict[str, tuple[int, DType]]] = []
    for k, (level, arrays) in enumerate(zip(format.levels, type.indices)):
        if level.arrays and positions[k + 1] and not level_bounds(format, shape)[k][1]:
            raise ValueError(
                f"the tensor does not fit {format}: level {k} needs a coordinate, "
                "but its axis is empty"
            )
        lengths = level.lengths(positions[k], positions[k + 1])
        wanted.append(
            {name: (lengths[name], each.dtype) for name, each in zip(level.arrays, arrays)}
        )
        if level.pos_bits:
            check_width(format, k, "pos", wanted[k]["pos"][1], range(positions[k + 1] + 1))
    indices = [sized for level in wanted for sized in level.values()]
    nbytes = sum(length * each.itemsize for length, each in [*indices, (positions[-1], dtype)])
    if nbytes > memory.PHYSICAL and module is np:
        raise memory.refusal(nbytes, f"a tensor of shape {shape} as {format}", REMEDY)
    fresh = module.zeros if zeroed or format.has_fill else module.empty
    levels = tuple(
        {name: (module.zeros if name == "pos" else fresh)(*sized) for name, sized in level.items()}
        for level in wanted
    )
    val = fresh(val_shape(format, shape, positions[format.tail]), dtype)
    return Storage(format, shape, levels, val)


def batched(flat: Storage, target: TensorFormat) -> Storage:
    """Give each batch its own row of every array."""
    batches = tuple(level_sizes(target, flat.shape)[: target.head])
    module = module_of(flat.val)
    edges = module.arange(math.prod(batches) + 1)
    indices: list[dict[str, Array]] = [{} for _ in target.levels]
    count = 1
    for k in range(target.head, target.tail):
        level, view, parents = target.levels[k], flat.view(k), count
        rows = [level.cut(view, start, stop) for start, stop in pairwise(edges.tolist())]
        edges = level.first(view, edges).astype(np.int64)
        counts = set(module.diff(edges).tolist()) or {parents * view.size if level.full else 0}
        if len(counts) > 1:
            raise ValueError(
                f"batches of {target} must all hold the same number of entries, but they hold "
                f"{min(counts)} to {max(counts)}; use dense levels in place of batch"
            )
        count = counts.pop()
        for name, length in level.lengths(parents, count).items():
            stacked = module.concatenate([flat.indices[k][name][:0], *(row[name] for row in rows)])
            indices[k][name] = stacked.reshape(*batches, length)
    return Storage(
        target, flat.shape, tuple(indices), flat.val.reshape(val_shape(target, flat.shape, count))
    )
