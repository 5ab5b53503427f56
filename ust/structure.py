"""Operations that keep values as they are: they drop entries, move them, or count them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ust.codegen.expression import (
    Access,
    Apply,
    Coordinate,
    Expression,
    Stored,
    Typed,
    joined,
    masked,
)
from ust.codegen.tracing import elementwise, reductions
from ust.codegen.tracing import structure as symbolic
from ust.codegen.tracing.functions import mapped
from ust.codegen.tracing.symbols import Symbol
from ust.formats.axes import standard_dimensions
from ust.formats.dtypes import BOOL, DType
from ust.formats.format import as_format
from ust.formats.validation import checked_shape
from ust.planner import recycling
from ust.planner.formulas.formula import Formula, Placement

from . import calls
from .calls import Call, run
from .creation import asarray
from .gradients import wanted
from .products import as_dtype
from .tensor import Tensor
from .tracing import as_axes, describe

Shape = tuple[int, ...]

_ROWS, _COLUMNS = standard_dimensions(2)


def astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    """With values of another type. A tensor keeps its format."""
    dtype = as_dtype(dtype)
    if not isinstance(x, Tensor) or wanted(x):
        return run(Call(elementwise.astype, (x,), (dtype,)))
    if not copy and dtype == x.dtype:
        return x
    format = x._view.storage.format
    if type(x) is not Tensor or not format.is_sparse or not x._current().storage.format.is_unique:
        return deepcopy(x) if dtype == x.dtype else asarray(x, dtype=dtype)
    view = x._current()
    with view.library.working(), np.errstate(invalid="ignore"):  # padding may hold anything
        return Tensor(view.with_values(recycling.copy(view.storage.val, dtype)))


def tril(x: Any, k: int = 0, *, format: Any = None) -> Any:
    """The entries on and below diagonal `k`, in each matrix of a batch."""
    return run(Call(symbolic.tril, (x, _offset(k)), (), None, format))


def triu(x: Any, k: int = 0, *, format: Any = None) -> Any:
    """The entries on and above diagonal `k`, in each matrix of a batch."""
    return run(Call(symbolic.triu, (x, _offset(k)), (), None, format))


def _offset(k: int) -> np.int64:
    """An argument of the kernel, however small it is."""
    return np.int64(min(max(operator.index(k), -(2**62)), 2**62))


def eliminate_zeros(x: Any, *, format: Any = None) -> Any:
    """A tensor without the entries that are zero. Unlike SciPy's method, it leaves `x` alone."""
    return run(Call(symbolic.nonzeros, (x,), (), None, format))


def count_nonzero(x: Any, axis: reductions.Axes = None, *, keepdims: bool = False) -> Any:
    """As in NumPy."""
    return run(Call(symbolic.count_nonzero, (x,), (as_axes(axis), keepdims)))


def count_entries(x: Tensor) -> int:
    if x.format.is_strided or not any(each.has_fill or each.is_coded for each in x.format.parts):
        return x.nse
    return int(run(Call(symbolic.count_stored, (x,))))


def nonzero(x: Any) -> tuple[Any, ...]:
    """The coordinates of the nonzero entries in C order, as an array for each axis."""
    x = asarray(x).detach()
    if x.format.is_strided:
        view = x.convert("coo")._current()
    else:
        view = calls.evaluate(_listing(x.shape, x.dtype), {"A": x})._current()
    with view.library.working():
        return tuple(view.library.adopt(each["crd"]) for each in view.storage.indices)


@lru_cache(maxsize=256)
def _listing(shape: Shape, dtype: DType) -> Formula:
    indices = standard_dimensions(len(shape))
    in_place = Placement(tuple(map(Coordinate, indices)), shape, ordered=True)
    is_nonzero = Typed(Access("A", indices), dtype)
    return moving(len(shape), BOOL, in_place, [is_nonzero], as_format("coo", len(shape)))


def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    """As in NumPy, but a copy. A matrix's diagonal is a dense vector."""
    shape = x.shape if isinstance(x, Symbol | Tensor) else describe(x).shape
    root = x._view.storage.format.axes[:1] if isinstance(x, Tensor) else ()
    axes, k, part = _diagonal(shape, root == (_COLUMNS,), operator.index(offset), axis1, axis2)
    by_row = run(Call(symbolic.diagonal_by_row, (x, k), axes))
    return by_row if part is None else by_row[..., part]


@lru_cache(maxsize=256)
def _diagonal(
    shape: Shape, by_columns: bool, offset: int, axis1: int, axis2: int
) -> tuple[tuple[int, int], np.int64, slice | None]:
    """The two axes and the offset, and what the diagonal covers of the first axis, unless all.

    The first is the shorter, since the result has a place for each of its coordinates; or else the
    one that threads can own.
    """
    if len(shape) < 2:
        raise ValueError(f"an array of shape {shape} has no diagonals")
    first, second = normalize_axis_tuple((axis1, axis2), len(shape))
    if (shape[first], by_columns and not first) > (shape[second], False):
        first, second, offset = second, first, -offset
    start, stop = max(-offset, 0), max(min(shape[first], shape[second] - offset), 0)
    part = None if (start, stop) == (0, shape[first]) else slice(start, stop)
    return (first, second), _offset(offset), part


def trace(x: Any, offset: int = 0) -> Any:
    """The sum along a diagonal of the first two axes."""
    return diagonal(x, offset).sum(-1)


def map_values(
    x: Tensor, function: Callable[..., Any], coordinates: bool, inplace: bool, format: Any
) -> Any:
    call = Call(mapped, (x,), (function, coordinates), None, format, retraces=True)
    if not inplace:
        return run(call)
    _check_writable(x, format)
    view = x._current()
    formula, operands = calls.prepare(call)
    calls.check_cast(formula.dtype, x.dtype, "the tensor")
    if x.format.is_strided:
        values = asarray(calls.evaluate(formula, operands))._current().storage.strided
        target = view.storage.strided
    else:
        in_slots = replace(formula, like=Access("A", formula.indices))
        values, target = calls.evaluate(in_slots, operands)._current().storage.val, view.storage.val
    with view.library.working():
        target[...] = values
    if view.origin is not None:
        view.library.written(view.origin.tensor)
    return x


def _check_writable(x: Tensor, format: Any) -> None:
    faults = {
        "is tuned or a sum of formats": type(x) is not Tensor,
        "may hold duplicates": not all(each.is_unique for each in x.format.parts),
        "requires a gradient": wanted(x),
        "is to get another format": format is not None,
    }
    for fault, applies in faults.items():
        if applies:
            raise ValueError(f"a tensor that {fault} cannot be mapped in place; drop inplace=True")


def reshape(x: Any, shape: int | Sequence[int], order: str = "C", *, format: Any = "coo") -> Any:
    """As in NumPy, but a sparse tensor is copied."""
    if isinstance(x, Symbol):
        raise TypeError(
            "a traced array cannot be reshaped; index it with None, or reshape it first"
        )
    if order not in ("C", "F"):
        raise ValueError(f'order must be "C" or "F", not {order!r}')
    x = asarray(x)
    shape = _completed(shape, x.shape)
    if order == "F":
        flipped = asarray(reshape(x.T, shape[::-1])).T
        return as_native(flipped) if flipped.format.is_strided else flipped.convert(format)
    if x.format.is_strided:
        return as_native(x).reshape(shape)
    if not shape:
        return x.sum(dtype=x.dtype)
    by_columns = x._view.storage.format.axes == (_COLUMNS, _ROWS) and type(x) is Tensor
    if by_columns and not x.format.has_fill and x.shape[0] <= 4 * x.nse:
        # One counting sort, where the new coordinates would take several.
        x = x.convert("csr")
    formula, numbers = _reshaping(x.shape, shape, x.dtype, as_format(format, len(shape)))
    return calls.evaluate(formula, {"A": x, **numbers})


def _completed(given: int | Sequence[int], old: Shape) -> Shape:
    """With the extent that -1 stands for."""
    shape = tuple(map(operator.index, given if isinstance(given, Sequence) else [given]))
    size, rest = math.prod(old), math.prod(extent for extent in shape if extent != -1)
    if shape.count(-1) == 1 and rest > 0:
        shape = tuple(size // rest if extent == -1 else extent for extent in shape)
    if math.prod(shape) != size or min(shape, default=0) < 0:
        raise ValueError(f"a tensor of shape {old} cannot take the shape {given}")
    if size >= 2**63:
        raise ValueError(f"shape {old} has too many positions to number them in 64 bits")
    return checked_shape(shape)


@lru_cache(maxsize=256)
def _reshaping(old: Shape, new: Shape, dtype: DType, format: Any) -> tuple[Formula, dict[str, Any]]:
    numbers = Numbers()
    first, *rest = map(Coordinate, standard_dimensions(len(old)))
    position: Expression = first
    for coordinate, extent in zip(rest, old[1:]):
        position = Apply("add", (Apply("mul", (position, numbers.of(extent))), coordinate))
    coordinates: list[Expression] = []
    for extent in reversed(new[1:]):
        divisor = numbers.of(max(extent, 1))
        coordinates.insert(0, Apply("remainder", (position, divisor)))
        position = Apply("floor_divide", (position, divisor))
    placement = Placement((position, *coordinates), new, ordered=True)
    return moving(len(old), dtype, placement, format=format), numbers


class Numbers(dict[str, Any]):
    """The integers of a formula, which are arguments so that one kernel serves any size."""

    def of(self, number: int) -> Access:
        self[name := f"c{len(self)}"] = np.int64(number)
        return Access(name, immediate=True)


def moving(
    ndim: int,
    dtype: DType,
    placement: Placement,
    conditions: Sequence[Expression] = (),
    format: Any = None,
) -> Formula:
    """The entries of `A` that meet the conditions, each in its new place."""
    source = Access("A", standard_dimensions(ndim))
    value = masked(joined("and", [Stored(source), *conditions]), source) if conditions else source
    return Formula(value, source.indices, dtype, format, None, bool(conditions), placement)


def as_native(x: Tensor) -> Any:
    """A tensor in a dense format, as an array of its library."""
    if wanted(x):
        return run(Call(elementwise.positive, (x,)))
    view = x._current()
    with view.library.working():
        return view.library.adopt(x._lent().strided)
