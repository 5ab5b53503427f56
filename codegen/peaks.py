"""Maxima that are subtracted only to keep `exp` in range, and so need no gradient."""

from functools import cache

from ust.formats.axes import Dimension

from .expression import (
    MAX,
    SUM,
    Apply,
    Expression,
    Literal,
    Reduce,
    Typed,
    masked,
    nodes,
    rename,
    transform,
)


def without_floors(value: Expression) -> Expression:
    """`max(total, 1)` as `total`, where a term of that sum is `exp(0)` unless it has none."""

    def unfloored(node: Expression) -> Expression:
        match node:
            case Apply("max", (Reduce(term, indices) as total, Literal(1))) if total.reducer == SUM:
                return total if _reaches_one(term, indices) else node
        return node

    return transform(value, unfloored)


def _reaches_one(term: Expression, indices: tuple[Dimension, ...]) -> bool:
    match term:
        case Apply("mask", (where, Apply("exp", (Apply("sub", (x, Reduce() as peak)),)))):
            if peak.reducer == MAX and len(peak.indices) == len(indices):
                return rename(peak.value, dict(zip(peak.indices, indices))) == masked(where, x)
    return False


def idle_peaks(value: Expression) -> set[Expression]:
    """The maxima that could be any other finite number, without changing the value."""
    peaks = (node for node in nodes(value) if isinstance(node, Reduce) and node.reducer == MAX)
    return {peak for peak in peaks if _degree(value, peak) == 0}


def _degree(value: Expression, peak: Reduce) -> int | None:
    """The `n`, if there is one, for which the value is `exp(-n * peak)` times what lacks it."""

    @cache
    def degree(node: Expression) -> int | None:
        match node:
            case _ if node == peak:
                return None
            case Apply("exp", (Apply("sub", (x, shift)),)) if shift == peak and degree(x) == 0:
                return 1
        found = [n for n in map(degree, node.children) if n is not None]
        if len(found) < len(node.children):
            return None
        match node, found:
            case Apply("mul"), (left, right):
                return left + right
            case Apply("divide"), (left, right):
                return left - right
            case Apply("add" | "sub"), (left, right) if left == right:
                return left
            case (Apply("mask"), (0, own)) | (Typed(), (own,)):
                return own
            case Reduce(_, indices, reducer), (own,) if reducer == SUM:
                if not own or set(indices).isdisjoint(peak.free):
                    return own
        return None if any(found) else 0

    return degree(value)
