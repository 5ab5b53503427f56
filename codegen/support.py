"""Where an expression can be present, given which of its operands are sparse."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from ust.formats.axes import Dimension

from .expression import Access, Apply, Expression, Reduce, Stored, Typed, accesses

# Present where all the sources in at least one of these sets are. A source is a sparse operand, or
# a reduction with a sparse result.
Support: TypeAlias = frozenset[frozenset[Access | Reduce]]
EVERYWHERE: Support = frozenset([frozenset()])

# An absent factor or numerator gives zero even against NaN. The others keep zero by arithmetic.
NEEDS_ALL = frozenset(["mul", "and"])
NEEDS_FIRST = frozenset(["divide", "mask"])
NEEDS_ANY = frozenset(
    {"add", "sub", "or", "xor", "min", "max", "ne", "lt", "neg", "abs", "sign", "conj", "real"}
    | {"imag", "sqrt", "cbrt", "expm1", "log1p", "sin", "tan", "sinh", "tanh", "asin", "atan"}
    | {"asinh", "atanh", "erf", "floor", "ceil", "trunc", "rint"}
)


def support(
    expression: Expression, sparse: Collection[str], every_reduction: bool = False
) -> Support:
    """A mask's condition may be false at some of these points too.

    With `every_reduction`, one that would be dense by itself counts as a source as well.
    """
    inner = partial(support, sparse=sparse, every_reduction=every_reduction)
    match expression:
        case Access(operand) if operand in sparse:
            return frozenset([frozenset([expression])])
        case Reduce(term) if every_reduction or is_sparse(term, expression.free, sparse):
            return frozenset([frozenset([expression])])
        case Typed(value) | Stored(value):
            return inner(value)
        case Apply(operator, operands) if operator in NEEDS_FIRST:
            return inner(operands[0])
        case Apply(operator, operands) if operator in NEEDS_ALL:
            choices = product(*map(inner, operands))
            return _minimal(frozenset().union(*choice) for choice in choices)
        case Apply(operator, operands) if operator in NEEDS_ANY:
            return _minimal(sources for each in operands for sources in inner(each))
    return EVERYWHERE


def present_where(operator: str, operands: Sequence[Any]) -> Any:
    """The same rules point by point, from arrays that say where each operand is present.

    `numpy.True_` stands for everywhere.
    """
    gaps = [each for each in operands if each is not np.True_]
    if operator in NEEDS_FIRST:
        return operands[0]
    if operator in NEEDS_ALL and gaps:
        return reduce(np.logical_and, gaps)
    if operator in NEEDS_ANY and len(gaps) == len(operands):
        return reduce(np.logical_or, gaps)
    return np.True_


def ordered(alternatives: Support) -> list[list[Access | Reduce]]:
    """The same in every process, so that generated code is too."""
    return sorted((sorted(sources, key=str) for sources in alternatives), key=str)


def _minimal(alternatives: Iterable[frozenset[Access | Reduce]]) -> Support:
    found = set(alternatives)
    return frozenset(each for each in found if not any(other < each for other in found))


def is_sparse(term: Expression, kept: Sequence[Dimension], sparse: Collection[str]) -> bool:
    """Whether a result is sparse, once every index of `term` but those `kept` is reduced.

    It is if a sparse operand survives whole, if sparse operands tie two kept indices together,
    or if several meet with no dense one. So a row sum is dense, as is sparse times dense.
    """
    alone = all(each.operand in sparse for each in accesses(term) if each.free)
    return all(_stays_sparse(sources, set(kept), alone) for sources in support(term, sparse))


def _stays_sparse(sources: frozenset[Access | Reduce], kept: set[Dimension], alone: bool) -> bool:
    groups: list[set[Dimension]] = []
    for source in sources:
        if source.free and kept.issuperset(source.free):
            return True
        linked = [group for group in groups if group.intersection(source.free)]
        groups = [group for group in groups if group not in linked]
        groups.append(set(source.free).union(*linked))
    between_sparse = len(sources) > 1 and alone
    return any(len(group & kept) > (0 if between_sparse else 1) for group in groups)
