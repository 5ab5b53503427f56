"""`tensor[key]`, by NumPy's rules: which of slicing, selection and look-up a key asks for."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ust.formats.dtypes import Array

from . import selection, slicing
from .creation import asarray
from .structure import Shape, as_native, nonzero, reshape
from .tensor import Tensor

# What is taken along one axis. None adds an axis.
Item: TypeAlias = int | range | Array | None


def index(x: Tensor, key: Any) -> Any:
    if x._view.storage.format.is_strided:
        return as_native(x)[key]
    key, shape = key if isinstance(key, tuple) else (key,), x.shape
    if len(key) == len(shape) and all(type(i) is int and 0 <= i < n for i, n in zip(key, shape)):
        return selection.element(x, key)  # which loops do, so it skips the rest
    if len(key) <= len(shape) and {*map(type, key)} == {slice}:
        ranges = [range(*each.indices(extent)) for each, extent in zip(key, shape)]
        return slicing.window(x, [*ranges, *map(range, shape[len(key) :])])
    items = _items(key, shape)
    along = [item for item in items if item is not None]
    arrays = {axis: item for axis, item in enumerate(along) if isinstance(item, np.ndarray)}
    if not arrays:
        result = slicing.window(x, along)
        return result if len(along) == len(items) else _shaped(result, _shape(items))
    whole = [range(shape[axis]) if axis in arrays else item for axis, item in enumerate(along)]
    if whole != list(map(range, shape)):
        x = slicing.window(x, whole)
    elif len(arrays) == 1 and len(along) == len(items):
        ((axis, coordinates),) = arrays.items()
        if coordinates.ndim == 1:
            return selection.take(x, coordinates, axis)
    picked, points = _picked(x, whole, arrays)
    advanced = [n for n, item in enumerate(items) if isinstance(item, int | np.ndarray)]
    # NumPy puts the axes of index arrays in their place, unless something stands between them.
    first = advanced[0] if advanced[-1] - advanced[0] < len(advanced) else 0
    before, after = _shape(items[:first]), _shape(items[first:])
    lead = sum(isinstance(item, range) for item in along[: min(arrays)])
    if lead and not first:
        width = picked.ndim - sum(isinstance(item, range) for item in along)
        moved = range(lead, lead + width)
        picked = picked.transpose(*moved, *range(lead), *range(moved.stop, picked.ndim))
    return _shaped(picked, (*before, *points, *after))


def _picked(x: Tensor, whole: Sequence[Any], arrays: dict[int, Array]) -> tuple[Any, Shape]:
    """With the shape of the index arrays. Its axes, flat unless they cross, replace the first's."""
    kept = [axis for axis, item in enumerate(whole) if isinstance(item, range)]
    axes, shape = [kept.index(axis) for axis in arrays], _broadcast_shape(arrays)
    sizes = tuple(each.size for each in arrays.values())
    crosses = shape == sizes and all(
        each.ndim >= len(sizes) - n and each.shape[n - len(sizes)] == each.size
        for n, each in enumerate(arrays.values())
    )
    if crosses and axes[-1] - axes[0] < len(axes):  # as after `numpy.ix_`
        for axis, each in zip(axes, arrays.values()):
            x = selection.take(x, each.ravel(), axis)
        return x, shape
    flat = [each.ravel() for each in np.broadcast_arrays(*arrays.values())]
    return selection.gather(x, axes, flat, dense=len(axes) == x.ndim), shape


def _broadcast_shape(arrays: dict[int, Array]) -> tuple[int, ...]:
    shapes = [each.shape for each in arrays.values()]
    try:
        return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast together") from None


def _shape(items: Sequence[Item]) -> tuple[int, ...]:
    kept = (item for item in items if item is None or isinstance(item, range))
    return tuple(1 if item is None else len(item) for item in kept)


def _shaped(result: Any, shape: tuple[int, ...]) -> Any:
    if result.shape == shape:
        return result
    return reshape(result, shape) if isinstance(result, Tensor) else result.reshape(shape)


def _items(key: tuple[Any, ...], shape: tuple[int, ...]) -> list[Item]:
    """An item for each axis, within bounds and counted from the start."""
    parts = list(map(_part, key))
    spare = len(shape) - sum(map(_width, parts))
    if spare < 0 or sum(part is Ellipsis for part in parts) > 1:
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    items: list[Item] = []
    axis = 0
    for part in parts:
        width = spare if part is Ellipsis else _width(part)
        extents = shape[axis : axis + width]
        if part is Ellipsis:
            items += map(range, extents)
        elif part is None or isinstance(part, slice):
            items.append(part and range(*part.indices(shape[axis])))
        elif isinstance(part, int) or part.dtype != bool:
            items.append(_within(part, axis, shape[axis]))
        elif part.shape == extents:
            items += nonzero(part.to("cpu")) if isinstance(part, Tensor) else part.nonzero()
        else:
            raise IndexError(f"a mask of shape {part.shape} does not fit axes of extents {extents}")
        axis += width
    return [*items, *map(range, shape[axis:])]


def _part(given: Any) -> Any:
    """An integer, an array on the host or a sparse mask, unless it is a slice, None or `...`."""
    if type(given) is int or given is None or given is Ellipsis or isinstance(given, slice):
        return given
    if not isinstance(given, (np.ndarray, np.generic, Sequence, bool, float)):
        given = asarray(given)
        if not given.format.is_strided and given.dtype == bool:
            return given
        given = given.to_numpy()
    array = np.asarray(given)
    if not array.size and not isinstance(given, np.ndarray):  # NumPy reads [] as floats
        array = array.astype(np.intp)
    if array.dtype.kind not in ("biu" if array.ndim else "iu"):
        raise IndexError(
            f"an index is an integer, a slice, None, ..., or an array of integers or of booleans, "
            f"not {array.dtype}"
        )
    return array if array.ndim else operator.index(array)


def _width(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return 1 if isinstance(part, (int, slice)) or part.dtype != bool else part.ndim


def _within(part: Any, axis: int, extent: int) -> Any:
    is_array = not isinstance(part, int)
    if is_array and not part.size:
        return part
    low, high = (int(part.min()), int(part.max())) if is_array else (part, part)
    if low < -extent or high >= extent:
        culprit = low if low < -extent else high
        raise IndexError(f"index {culprit} is out of bounds for axis {axis}, of extent {extent}")
    if low >= 0:
        return part
    return (part.astype(np.int64) if is_array else part) % extent
