"""The arrays of a new tensor: their types, room for them, and their division into batches."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ust.codegen.lowering.operands import bound_arguments, stride_name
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

from .. import memory, recycling
from ..staging import array_names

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


class Allocator:
    """Room for tensors of one type and shape, which kernels know by a name."""

    def __init__(self, name: str, type: StorageType, shape: tuple[int, ...]) -> None:
        self.format, self.shape, self.dtype = type.format, shape, type.val.dtype
        format, bounds = self.format, level_bounds(self.format, shape)
        self._levels = [
            (level, size, {kind: each.dtype for kind, each in zip(level.arrays, arrays)})
            for level, (_, size), arrays in zip(format.levels, bounds, type.indices)
        ]
        self._block = val_shape(format, shape, 0)[format.is_sparse :]
        self.names, self.scalars = array_names(name, format), bound_arguments(name, bounds)
        any_shape = val_shape(format, shape, 1)
        for axis, stride in enumerate(
            memory.layout(any_shape, self.dtype, range(len(any_shape))).strides
        ):
            self.scalars[stride_name(self.names[-1], axis)] = stride // self.dtype.itemsize

    def __call__(
        self, counts: Sequence[int], zeroed: bool, module: Any
    ) -> tuple[Storage, list[int]]:
        """With the positions above each level, and then in the last.

        `counts` has those of each level that starts a sparse run. `module` is NumPy or CuPy.
        """
        format, positions, lengths, nbytes = self.format, [1], [], 0
        for k, (level, size, types) in enumerate(self._levels):
            parents = positions[-1]
            count = parents * size if level.full else counts[k] if level.branches else parents
            positions.append(count)
            lengths.append(level.lengths(parents, count) if types else {})
            for kind, dtype in types.items():
                nbytes += lengths[k][kind] * dtype.itemsize
            if types and count and not size:
                raise ValueError(
                    f"the tensor does not fit {format}: level {k} needs a coordinate, "
                    "but its axis is empty"
                )
            if level.pos_bits:
                check_width(format, k, "pos", types["pos"], range(count + 1))
        nbytes += positions[-1] * self.dtype.itemsize
        if nbytes > memory.PHYSICAL and module is np:
            raise memory.refusal(nbytes, f"a tensor of shape {self.shape} as {format}", REMEDY)
        fresh = module.zeros if zeroed or format.has_fill else recycling.empty_of(module)
        indices: list[dict[str, Array]] = [{} for _ in lengths]
        for arrays, own, (_, _, types) in zip(indices, lengths, self._levels):
            for kind, dtype in types.items():
                arrays[kind] = (module.zeros if kind == "pos" else fresh)(own[kind], dtype)
        slots = (positions[format.tail], *self._block) if format.is_sparse else self._block
        return Storage(format, self.shape, tuple(indices), fresh(slots, self.dtype)), positions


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
