"""Users' functions are traced in every call, so each step of a trace is worked out only once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from .symbols import Symbol

F = TypeVar("F", bound=Callable[..., Any])

_MOST_STEPS = 8192
_steps: dict[Hashable, tuple[tuple[Any, ...], bool]] = {}


def recalled(function: Callable[..., Symbol], first: Symbol, *others: Any) -> Symbol:
    """`function(first, *others)`, for one that depends on nothing else.

    A step that has read a caller's number is not kept, since another might change it.
    """
    trace, kind = first.trace, type(first)
    parts = [each.signature if type(each) is kind else each for each in others]
    key = function, trace.context, first.signature, *parts
    if (known := _steps.get(key)) is not None:
        trace.prunes |= known[1]
        return kind(trace, *known[0])
    reads, pruned, trace.prunes = trace.reads, trace.prunes, False
    try:
        result = function(first, *others)
        if trace.reads == reads and result.number is None:
            if len(_steps) >= _MOST_STEPS:
                _steps.clear()
            fields = result.expression, result.shape, result.dtype, result.sparse, None
            _steps[key] = (*fields, result.format), trace.prunes
    finally:
        trace.prunes |= pruned
    return result


def remembered(function: F) -> F:
    """For a function of a symbol and of other hashable arguments, given by position."""
    return cast(F, wraps(function)(lambda *arguments: recalled(function, *arguments)))
