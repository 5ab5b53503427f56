"""Run-time guards for the sums that a rewrite has made liable to cancel."""

import math
from dataclasses import replace

from ust.codegen.expression import Apply, Assignment, Expression, Literal, Typed, joined, transform
from ust.formats.dtypes import double_type

from .algebra import Cancelling

_MOST_LOSS = 16  # how many times larger than their sum the terms may be
_SPARE = 2**26  # the same again, once float32 is widened


def guarded(assignment: Assignment, is_widened: bool = False) -> Assignment:
    """A sum that has lost too many bits becomes NaN, which raises the assignment's alarm."""
    loss = Literal(_MOST_LOSS * (_SPARE if is_widened else 1))

    def guard(node: Expression) -> Expression:
        if not isinstance(node, Cancelling):
            return node
        total = joined("add", node.terms)
        size = joined("add", [Apply("abs", (term,)) for term in node.terms])
        lost = Apply("lt", (Apply("mul", (Apply("abs", (total,)), loss)), size))
        return Apply("select", (Typed(lost, assignment.dtype), Literal(math.nan), total))

    if is_widened:
        dtype = double_type(assignment.dtype)
        assignment = replace(assignment, value=wide(assignment.value), dtype=dtype)
    return replace(assignment, value=transform(assignment.value, guard))


def unguarded(value: Expression) -> Expression:
    return transform(value, lambda x: joined("add", x.terms) if isinstance(x, Cancelling) else x)


def wide(value: Expression) -> Expression:
    """With float64 for every float."""

    def widened(node: Expression) -> Expression:
        return replace(node, dtype=double_type(node.dtype)) if isinstance(node, Typed) else node

    return transform(value, widened)
