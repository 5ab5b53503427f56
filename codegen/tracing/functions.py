"""Users' own functions, applied to the entries of a symbol."""

from collections.abc import Callable, Sequence
from typing import Any

from ust.formats.dtypes import BOOL

from ..expression import Apply
from .symbols import Symbol, broadcast


def mapped(x: Symbol, function: Callable[..., Any], coordinates: bool = False) -> Symbol:
    """`function` of each stored value, and of its coordinates if asked. The pattern is `x`'s."""
    positions = [x.coordinate(axis) for axis in range(x.ndim)] if coordinates else []
    result = spanning(called(function, x, *positions), [x])
    return result.restricted(x.stored) if x.sparse else result


def called(function: Callable[..., Any], *arguments: Symbol) -> Symbol:
    """`function` at points where all of its arguments are present. It has the first one's shape."""
    first, trace = arguments[0], arguments[0].trace
    outer, trace.within_entries = trace.within_entries, True
    try:
        like, result = broadcast(first, trace.lift(_returned(function, arguments)))
    finally:
        trace.within_entries = outer
    if like.shape != first.shape:
        raise ValueError(f"{_name(function)} turns shape {first.shape} into {result.shape}")
    return result.as_dense(first.shape)


def _returned(function: Callable[..., Any], arguments: Sequence[Symbol]) -> Any:
    returned = function(*(each.as_dense() for each in arguments))
    if returned is None or isinstance(returned, tuple):
        raise TypeError(f"{_name(function)} must return one value, not {type(returned).__name__}")
    return returned


def spanning(result: Symbol, arguments: Sequence[Symbol]) -> Symbol:
    """Only an operand gives an axis its extent, so one that a function ignored may have to stay.

    The sparse ones stay anyway, in the mask that the caller adds.
    """
    sparse = [each.expression.free for each in arguments if each.sparse]
    for each in arguments:
        lost = set(each.expression.free).difference(result.expression.free, *sparse)
        if lost and not each.sparse:
            either = (each.within(BOOL), result.expression, result.expression)
            result = result.holding(Apply("select", either))
    return result


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "the function")
