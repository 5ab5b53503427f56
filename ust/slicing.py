"""A range or one coordinate along each axis of a sparse tensor.

The caller has read the tensor's shape, so its view is current.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ust.codegen.expression import Apply, Coordinate, Expression, Literal, Typed
from ust.formats.axes import Dimension, standard_dimensions
from ust.formats.dtypes import INT64, DType
from ust.formats.format import TensorFormat, build
from ust.formats.storage import Storage
from ust.formats.validation import list_levels
from ust.planner import recycling
from ust.planner.balance import root_positions
from ust.planner.formulas.formula import Formula, Placement

from . import calls, selection
from .interop import View
from .structure import Numbers, moving
from .tensor import Tensor

_LONG_LIST = 2**15  # entries, beyond which finding a run takes less time than a pass over all


def window(x: Tensor, along: Sequence[Any]) -> Any:
    """An integer drops its axis, and the others take a range. The result is a copy."""
    along = list(along)
    if range not in map(type, along):
        return selection.element(x, along)
    root, whole = selection.root_axis(x), list(map(range, x._view.storage.shape))
    if root is not None and along[root] != whole[root]:  # then the rest need not be read
        item = along[root]
        is_last = [*along[:root], whole[root], *along[root + 1 :]] == whole
        if (isinstance(item, int) or item.step == 1) and _cuts(x):
            x = Tensor(x._view.derive(partial(_cut, root, item, is_last)))
            along[root : root + 1] = [] if isinstance(item, int) else [range(len(item))]
        elif isinstance(item, int):
            x, along[root], is_last = selection.take(x, np.array([item]), root), 0, False
        else:
            x = selection.take(x, np.arange(item.start, item.stop, item.step), root)
            along[root] = range(len(item))
        if is_last:
            return x
    if root is None and x._view.storage.val.size > _LONG_LIST:
        x = _around(x, along)
    own = x._view.storage
    formula, numbers = _windowing(tuple(along), own.shape, own.val.dtype)
    return calls.evaluate(formula, {"A": x, **numbers})


def _around(x: Tensor, along: Sequence[Any]) -> Tensor:
    """Of a sorted list of coordinates, the run that has all the wanted ones of its first axis."""
    view, own, format = x._view, x._view.storage, x._view.storage.format
    if not (_cuts(x) and format.is_flat and own.device is None):
        return x
    item = along[format.dimensions.index(format.axes[0])]
    if not (wanted := range(item, item + 1) if isinstance(item, int) else item):
        return x
    first, last = sorted((wanted[0], wanted[-1]))
    run = slice(*root_positions(own, [first, last + 1]).tolist())
    indices = list_levels(level["crd"][run] for level in own.indices)
    return Tensor(View.of(Storage(format, own.shape, indices, own.val[run]), view.library))


def _cuts(x: Tensor) -> bool:
    """Whether a run of the root's coordinates is a run of each array, and a tensor by itself."""
    return selection.is_legible(x) and _has_plain_runs(x._view.storage.format)


@lru_cache(maxsize=256)
def _has_plain_runs(format: TensorFormat) -> bool:
    can_cut = all(each.cuts for each in format.levels)
    is_simple = all(isinstance(axis, Dimension) for axis in format.axes)
    return can_cut and is_simple and format == format.sorted and not format.has_fill


def _cut(root: int, item: int | range, copies: bool, storage: Storage) -> Storage:
    format = storage.format
    rows = range(item, item + 1) if isinstance(item, int) else item
    start, stop = (rows.start, rows.stop) if rows else (0, 0)
    indices: list[Mapping[str, Any]] = []
    for k, level in enumerate(format.levels[1:], 1):
        view = storage.view(k)
        indices.append(level.cut(view, start, stop))
        start, stop = int(level.first(view, start)), int(level.first(view, stop))
    before, after, val = storage.shape[:root], storage.shape[root + 1 :], storage.val[start:stop]
    if isinstance(item, int):
        part = Storage(_without_root(format), (*before, *after), tuple(indices), val)
    else:
        part = Storage(format, (*before, len(rows), *after), ({}, *indices), val)
    return part.map(recycling.copy) if copies else part


@lru_cache(maxsize=256)
def _without_root(format: TensorFormat) -> TensorFormat:
    others = [each for each in format.dimensions if each != format.axes[0]]
    names = standard_dimensions(len(others))
    axes = (axis.at(dict(zip(others, names))) for axis in format.axes[1:])
    return build(names, tuple(zip(axes, format.levels[1:])))


@lru_cache(maxsize=256)
def _windowing(
    along: tuple[int | range, ...], shape: tuple[int, ...], dtype: DType
) -> tuple[Formula, dict[str, Any]]:
    numbers, tests = Numbers(), list[tuple[str, Expression, Expression]]()
    coordinates: list[Expression] = []
    for index, item, extent in zip(standard_dimensions(len(shape)), along, shape):
        at: Expression = Coordinate(index)
        if isinstance(item, int):
            tests.append(("eq", at, numbers.of(item)))
            continue
        if item != range(extent):
            start = numbers.of(item.start)
            at = Apply("sub", (at, start) if item.step > 0 else (start, at))
            step = min(abs(item.step), max(extent, 1))
            tests += [("le", Literal(0), at), ("lt", at, numbers.of(len(item) * step))]
            if step > 1:
                operands = at, numbers.of(step)
                tests.append(("eq", Apply("remainder", operands), Literal(0)))
                at = Apply("floor_divide", operands)
        coordinates.append(at)
    ranges = [item for item in along if isinstance(item, range)]
    ordered = all(item.step > 0 for item in ranges)
    placement = Placement(tuple(coordinates), tuple(map(len, ranges)), ordered)
    conditions = [Typed(Apply(test, (left, right)), INT64) for test, left, right in tests]
    return moving(len(shape), dtype, placement, conditions), numbers
