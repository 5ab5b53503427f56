"""Reductions over axes. An absent entry counts as zero, except under a mask."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ust.formats.dtypes import BOOL, INT64, DType

from ..expression import (
    MAX,
    MIN,
    SUM,
    Apply,
    Expression,
    Extent,
    Literal,
    Reduce,
    Reducer,
    Typed,
    joined,
)
from . import elementwise
from .steps import remembered
from .symbols import Symbol, bound, broadcast

Axes: TypeAlias = int | tuple[int, ...] | None


@remembered
def reduced(x: Symbol, axes: Sequence[int], reducer: Reducer = SUM) -> Symbol:
    """The entries that are present, combined over axes that are kept with extent 1."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    indices = [x.indices[axis] for axis in axes if x.indices[axis] in x.expression.free]
    value = bound(x.expression, indices, reducer) if indices else x.expression
    return x.holding(value, shape=shape)


@remembered
def squeezed(x: Symbol, axes: Sequence[int]) -> Symbol:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    places = [kept.index(axis) if axis in kept else None for axis in range(x.ndim)]
    return x.placed(tuple(places), tuple(x.shape[axis] for axis in kept))


def _axes(x: Symbol, axis: Axes) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _size(reduction: Reduce) -> Expression:
    return joined("mul", [Extent(index) for index in reduction.indices])


def sum(x: Symbol, axis: Axes, dtype: DType | None, keepdims: bool) -> Symbol:
    axes = _axes(x, axis)
    total = reduced(elementwise.astype(x, dtype or x.trace.types.of_sum(x.dtype)), axes)
    return total if keepdims else squeezed(total, axes)


def mean(x: Symbol, axis: Axes, dtype: DType | None, keepdims: bool) -> Symbol:
    axes = _axes(x, axis)
    terms = elementwise.astype(x, x.trace.types.of_quotient(dtype or x.dtype))
    result = reduced(terms, axes)
    if result.expression != terms.expression:
        total = result.expression
        assert isinstance(total, Reduce)
        result = result.holding(Apply("divide", (total, _size(total))))
    result = elementwise.astype(result, dtype or result.dtype)
    return result if keepdims else squeezed(result, axes)


def max(x: Symbol, axis: Axes, keepdims: bool) -> Symbol:
    return _extreme(MAX, x, _axes(x, axis), keepdims)


def min(x: Symbol, axis: Axes, keepdims: bool) -> Symbol:
    return _extreme(MIN, x, _axes(x, axis), keepdims)


def any(x: Symbol, axis: Axes, keepdims: bool) -> Symbol:
    return sum(x, axis, BOOL, keepdims)


def all(x: Symbol, axis: Axes, keepdims: bool) -> Symbol:
    if _has_empty(x, _axes(x, axis)):
        return elementwise.logical_not(any(x, axis, keepdims))
    return min(elementwise.astype(x, BOOL), axis, keepdims)


def _has_empty(x: Symbol, axes: Sequence[int]) -> bool:
    return 0 in (x.shape[axis] for axis in axes)


def _extreme(reducer: Reducer, x: Symbol, axes: tuple[int, ...], keepdims: bool) -> Symbol:
    """Zero takes part wherever fewer entries are present than there are positions."""
    if _has_empty(x, axes):
        raise ValueError(f"{reducer.name} over an empty axis of shape {x.shape} has no value")
    if x.dtype.kind == "c":
        raise TypeError(f"complex values have no {reducer.name}; take their abs or real part first")
    result = reduced(x, axes, reducer)
    if result.expression != x.expression and x.has_gaps:
        best = result.expression
        assert isinstance(best, Reduce)
        count = Reduce(replace(x, expression=best.value).stored, best.indices)
        counted = INT64 if len(best.indices) == 1 else np.dtype(np.float64)  # which cannot overflow
        has_gap = Typed(Apply("lt", (count, _size(best))), counted)
        value = Apply("select", (has_gap, Apply(reducer.name, (best, Literal(0))), best))
        whole = result.holding(value)
        result = whole.restricted(result.stored) if result.sparse else whole
    return result if keepdims else squeezed(result, axes)


def softmax(x: Symbol, mask: Symbol | None, axis: Axes) -> Symbol:
    x = elementwise.as_inexact(x)
    if mask is None:
        x = x.filled()
    else:
        x, mask = broadcast(x, mask)

    def taking_part(values: Symbol) -> Symbol:
        return values if mask is None else elementwise.mask(mask, values)

    logits = taking_part(x)
    axes = _axes(logits, axis)
    weights = elementwise.exp(elementwise.subtract(x, reduced(logits, axes, MAX)))
    total = reduced(taking_part(weights), axes)
    if mask is not None:  # only an empty row's is less, and this way the division can come late
        total = elementwise.maximum(total, x.trace.literal(1))
    return taking_part(elementwise.divide(weights, total))
