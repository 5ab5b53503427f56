"""Entries of a sparse tensor at listed coordinates, which are on the host and within bounds.

The caller has read the tensor's shape, so its view is current.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ust.codegen.expression import (
    Access,
    Apply,
    Coordinate,
    Expression,
    Literal,
    Reduce,
    Stored,
    Typed,
    masked,
)
from ust.formats.axes import Dimension, standard_dimensions
from ust.formats.devices import module_of
from ust.formats.dtypes import INT64, Array, DType, narrowest_index_type
from ust.formats.format import TensorFormat, as_format, build
from ust.formats.levels import Dense, Singleton
from ust.formats.storage import Storage
from ust.planner import segments
from ust.planner.formulas.formula import Formula, Placement
from ust.planner.formulas.joins import affords_root, nested_format

from . import calls
from .gradients import wanted
from .interop import View
from .interop.numpy_arrays import NUMPY
from .structure import moving
from .tensor import Tensor

_SMALL_TABLE = 2**16
_SEARCH_COST = 64  # a bisection of a long level takes as long as converting this many entries
_LISTED, _DENSE = as_format("coo", 1), as_format("dense", 1)


def root_axis(x: Tensor) -> int | None:
    """The axis along which any part of the tensor can be reached without reading the rest."""
    return _root_of(x._view.storage.format) if type(x) is Tensor else None


@lru_cache(maxsize=256)
def _root_of(format: TensorFormat) -> int | None:
    is_direct = format.levels[0].full and isinstance(format.axes[0], Dimension)
    return format.dimensions.index(format.axes[0]) if is_direct else None


def is_legible(x: Tensor) -> bool:
    """Whether its levels can be walked from Python, with no cursor and no gradient to record."""
    format = x._view.storage.format
    return type(x) is Tensor and not (format.is_coded or format.head or wanted(x))


def element(x: Tensor, point: Sequence[Any]) -> Any:
    """One value, as a scalar of the tensor's library."""
    view = x._view
    if view.library is NUMPY and is_legible(x) and view.storage.format.is_sparse:
        return _looked_up(x._current().storage, point)
    return gather(x, range(x.ndim), [np.array([each]) for each in point], dense=True)[0]


def _looked_up(storage: Storage, point: Sequence[int]) -> Any:
    format, val = storage.format, storage.val
    at = dict(zip(format.dimensions, point))
    coordinates = [axis.at(at) for axis in format.axes]
    positions: Sequence[int] = [0]
    for k in range(format.tail):
        positions = _matching(storage, k, positions, coordinates[k])
    tail = range(format.tail, len(coordinates))
    within = [coordinates[k] - storage.bounds[k][0] for k in tail]
    if within and within[-1] >= val.shape[-1]:  # a diagonal may end early
        positions = []
    if len(positions) == 1:
        return val[(positions[0], *within)]
    return sum((val[(p, *within)] for p in positions), val.dtype.type(0))


def _matching(storage: Storage, k: int, parents: Sequence[int], coordinate: int) -> Sequence[int]:
    """The positions of level `k` that have this coordinate, under any of these parents."""
    level, view = storage.format.levels[k], storage.view(k)
    if level.full:
        return [level.locate(view, parent, coordinate) for parent in parents]
    # A range of parents has one run of children, which is what makes COO quick.
    is_run = isinstance(parents, range) and k < storage.format.sorted_levels
    runs = [(parents[0], parents[-1] + 1)] if is_run and parents else [(p, p + 1) for p in parents]
    found: list[Sequence[int]] = []
    for first, last in runs:
        start, stop = int(level.first(view, first)), int(level.first(view, last))
        stored = level.coordinate(view, slice(start, stop))
        if k < storage.format.sorted_levels:
            low = bisect_left(stored, coordinate)
            found.append(range(start + low, start + bisect_right(stored, coordinate, low)))
        else:
            found.append((np.flatnonzero(stored == coordinate) + start).tolist())
    return found[0] if len(found) == 1 else [position for each in found for position in each]


def take(x: Tensor, coordinates: Array, axis: int) -> Any:
    """The parts at these coordinates of one axis, in their order."""
    own = x._view.storage
    extent, count, is_root = own.shape[axis], len(coordinates), axis == root_axis(x)
    if is_root and not wanted(x):
        with x._view.library.working():
            taken = segments.selected(own, coordinates)
        if taken is not None:
            return Tensor(View.of(taken, x._view.library, owned=True))
    if not is_root and extent <= max(4 * (own.val.size + count), _SMALL_TABLE):
        places = np.arange(count, dtype=_index_type(count))
        table = np.empty(extent, places.dtype)
        table.fill(-1)
        table[coordinates] = places
        ordered = not np.count_nonzero(coordinates[1:] <= coordinates[:-1])
        if ordered or np.count_nonzero(table >= 0) == count:  # each entry has one place at most
            shape = (*own.shape[:axis], count, *own.shape[axis + 1 :])
            is_numpy = x._view.library is NUMPY
            operands = {"A": x, "B": table if is_numpy else _beside(x, Storage.dense(table))}
            return calls.evaluate(_renumbering(shape, axis, own.val.dtype, ordered), operands)
    if (indexed := _with_full_root(x, [axis], count)) is not x:
        return take(indexed, coordinates, axis)
    return gather(x, [axis], [coordinates], dense=False)


def _with_full_root(x: Tensor, axes: Sequence[int], searches: int) -> Tensor:
    """A copy in which each coordinate of the root has its place, if searching would take longer."""
    own = x._view.storage
    format, entries = own.format, own.val.size
    if format.levels[0].full or not format.is_flat or searches * _SEARCH_COST < entries:
        return x
    if not (set(format.axes) == set(format.dimensions) and len(own.shape) > 1):
        return x
    root = format.dimensions.index(format.axes[0])
    if root not in axes or not affords_root(own.shape[root], entries) or type(x) is not Tensor:
        return x
    return x.convert(nested_format(format.dimensions, format.axes, dense_root=True))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _renumbering(shape: tuple[int, ...], axis: int, dtype: DType, ordered: bool) -> Formula:
    indices = standard_dimensions(len(shape))
    coordinates: list[Expression] = [Coordinate(index) for index in indices]
    coordinates[axis] = place = Access("B", (indices[axis],))
    is_taken = Typed(Apply("le", (Literal(0), place)), INT64)
    return moving(len(shape), dtype, Placement(tuple(coordinates), shape, ordered), [is_taken])


def gather(x: Tensor, axes: Sequence[int], coordinates: Sequence[Array], dense: bool) -> Any:
    """The parts at these points of some axes. The points' axis takes the place of the first.

    A result is `dense` only if they are all of the axes.
    """
    x = _with_full_root(x, axes, len(coordinates[0]))
    view = x._view
    own, count, first = view.storage, len(coordinates[0]), axes[0]
    # In the order of the tensor's own levels, so that it need not be converted.
    order = [own.format.dimensions.index(d) for d in own.format.axes if isinstance(d, Dimension)]
    if len(axes) > 1 and len(order) == len(own.shape):
        by_axis = dict(zip(axes, coordinates))
        axes = sorted(axes, key=order.index)
        coordinates = [by_axis[axis] for axis in axes]
    extents = [own.shape[axis] for axis in axes]
    dtype = _index_type(max(extents))
    levels = ({}, *({"crd": np.ascontiguousarray(each, dtype)} for each in coordinates))
    points = Storage(_points_format(len(axes)), (count, *extents), levels, np.ones(count, bool))
    scatters = dense and not wanted(x)
    format = (_LISTED if scatters else _DENSE) if dense else None
    formula = _gathering(len(own.shape), tuple(axes), first, own.val.dtype, format)
    result = calls.evaluate(formula, {"A": x, "B": _beside(x, points)})
    if not scatters:
        return result
    found = result._view.storage  # a pattern that is used once is not worth a program
    with view.library.working():
        values = module_of(found.val).zeros(count, found.val.dtype)
        values[found.indices[0]["crd"]] = found.val
        return view.library.adopt(values)


@lru_cache(maxsize=256)
def _index_type(extent: int) -> DType:
    return narrowest_index_type(-1, extent, 32)


@lru_cache(maxsize=32)
def _points_format(ndim: int) -> TensorFormat:
    names = standard_dimensions(ndim + 1)
    return build(names, tuple(zip(names, [Dense(), *[Singleton()] * ndim])))


@lru_cache(maxsize=256)
def _gathering(ndim: int, axes: tuple[int, ...], first: int, dtype: DType, format: Any) -> Formula:
    """A sum over the one entry that each point has. A mask, unlike a product, changes no bits."""
    point, *indices = standard_dimensions(ndim + 1)
    taken = tuple(indices[axis] for axis in axes)
    source, points = Access("A", tuple(indices)), Access("B", (point, *taken))
    value = Reduce(masked(Apply("and", (Stored(points), Stored(source))), source), taken)
    indices[first] = point
    kept = tuple(index for index in indices if index not in taken)
    return Formula(value, kept, dtype, format)


def _beside(x: Tensor, storage: Storage) -> Tensor:
    """Arrays from the host, as a tensor on the device and of the library that `x` has."""
    view = x._view
    with view.library.working():
        if view.storage.device is not None:
            storage = storage.map(module_of(view.storage.val).asarray)
        return Tensor(View.of(storage, view.library))
