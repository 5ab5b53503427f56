"""A tensor's arrays, and the part of their description that a kernel is specialised to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from .axes import Axis, Dimension, Interval, Skew
from .devices import Device, device_of, module_of
from .dtypes import Array, DType
from .format import TensorFormat, as_format
from .levels import LevelView


class ArrayType(NamedTuple):
    dtype: DType
    # For each axis, whether neighbours along it are neighbours in memory.
    contiguous: tuple[bool, ...]

    @classmethod
    def of(cls, array: Array) -> ArrayType:
        if array.ndim == 1:
            return cls(array.dtype, (array.strides[0] == array.itemsize or len(array) < 2,))
        # An axis too short to step along can have any stride: say what C order would.
        last, axes = array.ndim - 1, enumerate(zip(array.shape, array.strides))
        unit = (
            stride == array.itemsize if size > 1 and array.size else axis == last
            for axis, (size, stride) in axes
        )
        return cls(array.dtype, tuple(unit))

    @classmethod
    def plain(cls, dtype: DType, ndim: int) -> ArrayType:
        return cls(dtype, tuple(axis == ndim - 1 for axis in range(ndim)))


class StorageType(NamedTuple):
    format: TensorFormat
    # For each level, the types of its arrays in the order of `Level.arrays`.
    indices: tuple[tuple[ArrayType, ...], ...]
    val: ArrayType
    # The axes that loops must clip, because some slots lie past the tensor's edge.
    overhanging: frozenset[Axis]


@dataclass(frozen=True, eq=False)
class Storage:
    """Arrays in a format.

    `val` has an axis for each of the format's head levels, one for the positions of its last sparse
    level if it has any, and one for each tail level. Any array may be strided.
    """

    format: TensorFormat
    shape: tuple[int, ...]
    indices: tuple[Mapping[str, Array], ...]
    val: Array
    inside: bool = False  # no slot lies past the tensor's edge, so loops need no clipping

    @classmethod
    def dense(cls, array: Array) -> Storage:
        return cls(as_format("dense", array.ndim), array.shape, ({},) * array.ndim, array)

    @cached_property
    def extents(self) -> dict[Dimension, int]:
        return dict(zip(self.format.dimensions, self.shape))

    @property
    def intervals(self) -> Mapping[Axis, Interval]:
        return intervals(self.format, self.shape)

    @cached_property
    def type(self) -> StorageType:
        arrays = self.arrays
        packed = [each.dtype for each in arrays if each.strides == (each.itemsize,)]
        if len(packed) == len(arrays):
            return _packed_type(self.format, self.shape, self.inside, *packed)
        indices = tuple(
            tuple(ArrayType.of(arrays[name]) for name in level.arrays)
            for level, arrays in zip(self.format.levels, self.indices)
        )
        overhanging = frozenset() if self.inside else self.format.inverse.overhanging(self.extents)
        return StorageType(self.format, indices, ArrayType.of(self.val), overhanging)

    @property
    def arrays(self) -> list[Array]:
        arrays: list[Array] = []
        for level in self.indices:
            arrays += level.values()
        arrays.append(self.val)
        return arrays

    @property
    def strided(self) -> Array:
        """The tensor as an array, if its format `is_strided`."""
        return self.val.transpose([self.format.axes.index(d) for d in self.format.dimensions])

    @cached_property
    def bounds(self) -> list[tuple[int, int]]:
        """The origin and the size of each level."""
        bounds = list(level_bounds(self.format, self.shape))
        if bounds and self.format.stretches(len(bounds) - 1):
            bounds[-1] = bounds[-1][0], self.val.shape[-1]
        return bounds

    def view(self, k: int, batch: tuple[int, ...] = ()) -> LevelView:
        """Level `k`, within one batch if the format has head levels."""
        (origin, size), arrays = self.bounds[k], self.indices[k].items()
        return LevelView(origin=origin, size=size, **{name: array[batch] for name, array in arrays})

    def coded_view(self, k: int, parents: int) -> LevelView:
        view, above = self.view(k), self.format.axes[k - 1]
        view.parents = parents
        if k and isinstance(above, Skew) and self.format.axes[k] in (above.left, above.right):
            if self.format.levels[k - 1].arrays and not self.format.levels[k - 1].coded:
                view.reach = self._reach(k, above, parents)
        return view

    def _reach(self, k: int, above: Skew, parents: int) -> tuple[Array, Array]:
        """Where each diagonal enters and leaves the tensor, along level `k`."""
        module, axis = module_of(self.val), self.format.axes[k]
        stored = self.format.levels[k - 1].coordinate(self.view(k - 1), slice(parents))
        diagonals = stored.astype(np.int64)
        other = above.left if axis == above.right else above.right
        form = self.format.inverse.forms[other]
        first, last = self.intervals[other][0], self.intervals[other][1] - 1
        sign = form[axis]
        enters, leaves = ((end - form[above] * diagonals) * sign for end in (first, last)[::sign])
        low = module.maximum(enters, self.intervals[axis][0])
        return low, module.maximum(low, module.minimum(leaves + 1, self.intervals[axis][1]))

    def descend(self, k: int, positions: Any, stop: int) -> Any:
        """Where positions of level `k` start in level `stop - 1`, in the first batch."""
        batch = (0,) * self.format.head
        for below in range(max(k + 1, self.format.head), stop):
            starts = self.format.levels[below].first(self.view(below, batch), positions)
            positions = np.int64(1) * starts  # widened, whether a number or either library's array
        return positions

    def positions(self, k: int) -> int:
        """How many positions level `k` has in each batch. It reads no array."""
        if not all(self.val.shape[: self.format.head]):
            return 0
        if k < self.format.head:
            return 1
        level = self.format.levels[k]
        if level.coded:
            last = k == self.format.tail - 1
            return len(self.val) if last else len(self.indices[k + 1]["pos"]) - 1
        if level.full:
            return self.positions(k - 1) * self.bounds[k][1]
        return len(level.coordinate(self.view(k, (0,) * self.format.head), slice(None)))

    @cached_property
    def longest_segment(self) -> int:
        """The most positions that level 1 has under one of the root's. On a GPU, it waits once."""
        format = self.format
        if format.head or format.tail != 2 or format.is_coded or not self.positions(0):
            return 0
        parents = module_of(self.val).arange(self.positions(0) + 1)
        starts = format.levels[1].first(self.view(1), parents)
        return int((starts[1:] - starts[:-1]).max())

    @cached_property
    def device(self) -> Device:
        return device_of(self.val)

    def astype(self, dtype: DType) -> Storage:
        if dtype == self.val.dtype:
            return self
        with np.errstate(invalid="ignore"):  # slots that are no entries may hold anything
            return replace(self, val=self.val.astype(dtype))

    def copy(self) -> Storage:
        return self.map(lambda array: array.copy())

    def map(self, function: Callable[[Array], Array]) -> Storage:
        indices = [{name: function(each[name]) for name in each} for each in self.indices]
        return Storage(self.format, self.shape, tuple(indices), function(self.val), self.inside)

    def transposed(self, order: Sequence[int]) -> Storage:
        shape = tuple(self.shape[old] for old in order)
        transposed = replace(self, format=self.format.transposed(order), shape=shape)
        if "longest_segment" in vars(self):  # the levels are the same, and finding it again waits
            vars(transposed)["longest_segment"] = self.longest_segment
        return transposed


@lru_cache(maxsize=1024)
def _packed_type(
    format: TensorFormat, shape: tuple[int, ...], inside: bool, *dtypes: DType
) -> StorageType:
    """Of contiguous vectors, which is what nearly every new tensor has."""
    types = (ArrayType.plain(dtype, 1) for dtype in dtypes)
    indices = tuple(tuple(next(types) for _ in level.arrays) for level in format.levels)
    extents = dict(zip(format.dimensions, shape))
    overhanging = frozenset() if inside else format.inverse.overhanging(extents)
    return StorageType(format, indices, next(types), overhanging)


@lru_cache(maxsize=1024)
def intervals(format: TensorFormat, shape: tuple[int, ...]) -> Mapping[Axis, Interval]:
    """Of the dimensions, the levels, and every axis in between."""
    extents = dict(zip(format.dimensions, shape))
    return {axis: axis.interval(extents) for axis in format.inverse.forms}


@lru_cache(maxsize=1024)
def level_bounds(format: TensorFormat, shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    return tuple(
        (low, high - low) for low, high in map(intervals(format, shape).__getitem__, format.axes)
    )


def level_sizes(format: TensorFormat, shape: tuple[int, ...]) -> list[int]:
    return [size for _, size in level_bounds(format, shape)]


def val_shape(format: TensorFormat, shape: tuple[int, ...], positions: int) -> tuple[int, ...]:
    sizes = level_sizes(format, shape)
    return (*sizes[: format.head], *[positions] * format.is_sparse, *sizes[format.tail :])
