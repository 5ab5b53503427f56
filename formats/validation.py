"""The one door through which outside arrays become storage: after it, kernels trust them."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .axes import MAX_EXTENT, Skew
from .devices import device_of, module_of
from .dtypes import Array, DType, holds, index_type, value_type
from .format import MAX_LEVELS, TensorFormat
from .levels import Level, LevelView
from .storage import Storage, level_sizes, val_shape

_STRAY_DIAGONAL = 2**32  # how far outside the tensor a diagonal may lie, as SciPy's can


def checked_shape(shape: Iterable[Any]) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"a shape is a tuple of integers, not {shape!r:.80}") from None
    if len(extents) > MAX_LEVELS:
        raise ValueError(f"a tensor has at most {MAX_LEVELS} dimensions, not {len(extents):,}")
    if not all(0 <= extent <= MAX_EXTENT for extent in extents):
        raise ValueError(f"every extent must be from 0 to 2**56, but the shape is {extents}")
    return extents


def readable(array: Array) -> Array:
    """`array` itself, or a copy if kernels cannot address it: swapped bytes, or a split stride."""
    addressable = array.dtype.isnative and (device_of(array) is not None or array.flags.aligned)
    if addressable and not any(stride % array.itemsize for stride in array.strides):
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def whole_root(coordinates: Array) -> dict[str, Array]:
    """The arrays of a compressed root that holds all these coordinates."""
    count = len(coordinates)
    pos = np.array([0, count], np.int32 if count < 2**31 else np.int64)
    return {"pos": module_of(coordinates).asarray(pos), "crd": coordinates}


def list_levels(columns: Iterable[Array]) -> tuple[dict[str, Array], ...]:
    """The arrays of a list of coordinates, as COO has them, from a column for each level."""
    first, *rest = columns
    return whole_root(first), *({"crd": column} for column in rest)


def validated(
    format: TensorFormat, shape: Iterable[Any], indices: Sequence[Mapping[str, Array]], val: Array
) -> Storage:
    """Storage over these arrays, in `format` less any false claim of order or uniqueness."""
    shape = checked_shape(shape)
    value_type(val.dtype)
    batches = tuple(level_sizes(format, shape)[: format.head])
    arrays = tuple(_index_arrays(format, k, given, batches) for k, given in enumerate(indices))
    storage = Storage(format, shape, arrays, readable(val))
    levels = list(format.levels)
    counts = {_walk(storage, batch, levels) for batch in _distinct_batches(storage, batches)}
    if len(counts) > 1:
        raise ValueError("every batch must hold the same number of entries")
    positions = counts.pop() if counts else [0] * len(levels)
    trimmed = tuple(
        {
            name: a[..., :count] if name == "crd" and not level.coded else a
            for name, a in own.items()
        }
        for level, own, count in zip(levels, arrays, (*positions, *[0] * len(levels)))
    )
    val = _values(storage, positions[format.tail - 1] if format.is_sparse else 1)
    return Storage(format.with_levels(levels), shape, trimmed, val)


def _distinct_batches(storage: Storage, batches: tuple[int, ...]) -> Iterable[tuple[int, ...]]:
    """Batches with empty arrays are all alike, and a small file can declare any number of them."""
    if not storage.format.is_sparse or not all(batches):
        return ()
    differ = any(array.size for level in storage.indices for array in level.values())
    return np.ndindex(batches if differ else (1,) * len(batches))


def _index_arrays(
    format: TensorFormat, k: int, given: Mapping[str, Array], batches: tuple[int, ...]
) -> dict[str, Array]:
    level, found = format.levels[k], {}
    if set(given) != set(level.arrays):
        wanted = " and ".join(level.arrays) or "no arrays"
        raise ValueError(
            f"level {k} ({level}) takes {wanted}, but got {' and '.join(given) or 'none'}"
        )
    for name in level.arrays:
        array = given[name]
        if array.dtype.kind not in "iu" and not array.size:  # NumPy reads [] as floats
            array = array.astype(int)
        if array.dtype.kind not in "iu":
            raise TypeError(f"level {k}: {name} must hold integers, not {array.dtype}")
        if array.shape[:-1] != batches or not array.ndim:
            expected = ", ".join([*map(str, batches), "length"])
            raise ValueError(f"level {k}: {name} must have shape ({expected}), not {array.shape}")
        found[name] = readable(with_width(format, k, name, array))
    return found


def with_width(format: TensorFormat, k: int, name: str, array: Array) -> Array:
    """An index array in the width that its level spells out, if it does."""
    bits = format.levels[k].widths.get(name, 8 * array.itemsize)
    if bits == 8 * array.itemsize:
        return array
    low, high = (int(array.min()), int(array.max()) + 1) if array.size else (0, 0)
    dtype = index_type(bits, low < 0 or (name == "crd" and format.axes[k].signed))
    if format.levels[k].coded and array.dtype.kind == "u":
        dtype = np.dtype(f"uint{bits}")
    check_width(format, k, name, dtype, range(low, high))
    return array.astype(dtype)


def check_width(format: TensorFormat, k: int, name: str, dtype: DType, values: range) -> None:
    if not holds(dtype, values.start, values.stop):
        raise ValueError(
            f"level {k} ({format.axes[k]}: {format.levels[k]}): {name} must hold {values.start} to "
            f"{values.stop - 1}, which {8 * dtype.itemsize} bits cannot; "
            "widen it, or leave the width out"
        )


def _walk(storage: Storage, batch: tuple[int, ...], levels: list[Level]) -> tuple[int, ...]:
    """Check one batch, weaken `levels` to what it obeys, and count the positions of each level."""
    format = storage.format
    counts, parents = [0] * format.head, 1
    for k in range(format.head, format.tail):
        level = levels[k]
        view = storage.coded_view(k, parents) if level.coded else storage.view(k, batch)
        lists_coordinates = not (level.full or level.coded)
        try:
            count = level.count(view, parents)
            if lists_coordinates:
                _check_coordinates(storage, k, view, count)
        except ValueError as error:
            raise ValueError(f"level {k} ({format.axes[k]}: {level}): {error}") from None
        counts.append(count)
        run = format.run(k)
        if k == run[-1] and lists_coordinates and levels[run.start].branches:
            top = storage.view(run.start, batch)
            above = counts[run.start - 1] if run.start > format.head else 1
            columns = [levels[j].coordinate(storage.view(j, batch), slice(count)) for j in run]
            starts = levels[run.start].first(top, slice(above + 1))
            levels[run.start : run.stop] = _observed(levels[run.start : run.stop], starts, columns)
        parents = count
    return tuple(counts)


def _check_coordinates(storage: Storage, k: int, view: LevelView, count: int) -> None:
    coordinates = storage.format.levels[k].coordinate(view, slice(count))
    if len(coordinates) < count:
        raise ValueError(
            f"crd has {len(coordinates)} elements, but the level has {count} positions"
        )
    if count:
        slack = _STRAY_DIAGONAL * isinstance(storage.format.axes[k], Skew)
        low, high = view.origin, view.origin + view.size
        for extreme in (int(coordinates.min()), int(coordinates.max())):
            if not low - slack <= extreme < high + slack:
                raise ValueError(
                    f"coordinate {extreme} is out of range: "
                    f"shape {storage.shape} allows {low} to {high - 1}"
                )


def _observed(run: Sequence[Level], starts: Array, columns: Sequence[Array]) -> list[Level]:
    """A run of levels with only those of its claims that its coordinates bear out."""
    # Whether each position is tied with the one before, in every column so far.
    tied = module_of(starts).ones(len(columns[0]) + 1, bool)
    tied[starts] = False
    tied = tied[1:-1]
    observed, ordered = [], True
    for k, (level, column) in enumerate(zip(run, columns)):
        if ordered:
            tied &= column[1:] <= column[:-1]
            repeats = bool(tied.any())
            ordered = not (repeats and (tied & (column[1:] < column[:-1])).any())
        unique = level.unique
        if unique and k in (0, len(run) - 1):  # in between, coordinates repeat by design
            # Out of order, only a sort can tell. That is worth it if the format spells it out.
            spelled = not all(each.ordered for each in run) and device_of(starts) is None
            unique = not repeats if ordered else spelled and _distinct(starts, columns[: k + 1])
        observed.append(replace(level, unique=unique, ordered=ordered and level.ordered))
    return observed


def _distinct(starts: Array, columns: Sequence[Array]) -> bool:
    parents = np.repeat(np.arange(len(starts) - 1), np.diff(starts).astype(np.intp))
    rows = np.stack([parents, *(column.astype(np.int64) for column in columns)], axis=1)
    return len(np.unique(rows, axis=0)) == len(rows)


def _values(storage: Storage, positions: int) -> Array:
    format, val = storage.format, storage.val
    shape = val_shape(format, storage.shape, positions)
    if format.levels and format.levels[-1].elastic and val.ndim == len(shape) > 1:
        shape = (*shape[:-1], val.shape[-1])
    if val.ndim == 1 and val.size >= math.prod(shape):
        return val[: math.prod(shape)].reshape(shape)
    if val.ndim == len(shape) and format.is_sparse:
        val = val[(slice(None),) * format.head + (slice(positions),)]  # SciPy keeps spare capacity
    if val.shape != shape:
        raise ValueError(
            f"val has shape {storage.val.shape}, but the levels need {math.prod(shape)} values, "
            f"flat or in shape {shape}"
        )
    return val
