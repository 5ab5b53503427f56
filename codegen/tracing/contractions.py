"""`einsum` and `matmul`, over any semiring."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ust.formats.dtypes import BOOL

from ..expression import (
    LEFT,
    MAX,
    MIN,
    PRODUCT,
    RIGHT,
    SUM,
    Expression,
    Literal,
    Reducer,
    accesses,
    joined,
    substitute,
)
from . import subscripts
from .elementwise import FUNCTIONS, astype
from .functions import called, spanning
from .reductions import reduced, squeezed
from .symbols import Symbol, as_number


class Semiring(NamedTuple):
    add: Callable[..., Any]  # associative and commutative
    multiply: Callable[..., Any]
    identity: complex  # of `add`


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "plus": FUNCTIONS["add"],
    "times": FUNCTIONS["multiply"],
    "min": FUNCTIONS["minimum"],
    "max": FUNCTIONS["maximum"],
    **{name: FUNCTIONS[f"logical_{name}"] for name in ("or", "and", "xor")},
    "first": lambda x, y: x,
    "second": lambda x, y: y,
    "pair": lambda x, y: astype(x.trace.literal(1), x.trace.types.common([x, y])),
}
_IDENTITIES = {
    "plus": 0,
    "times": 1,
    "min": math.inf,
    "max": -math.inf,
    "or": 0,
    "and": 1,
    "xor": 0,
}
_LOGICAL = [_OPERATIONS[name] for name in ("or", "and", "xor")]


def as_semiring(given: Any) -> Semiring | None:
    """None for ordinary arithmetic."""
    if given is None or given == "plus_times":
        return None
    if isinstance(given, str):
        add, _, multiply = given.partition("_")
        if add not in _IDENTITIES or multiply not in _OPERATIONS:
            raise ValueError(
                f'a semiring is named as in "min_plus": one of {", ".join(_IDENTITIES)}, and then '
                f"one of {', '.join(_OPERATIONS)}; not {given!r}"
            )
        return Semiring(_OPERATIONS[add], _OPERATIONS[multiply], _IDENTITIES[add])
    match given:
        case (add, multiply, identity) if callable(add) and callable(multiply):
            if (number := as_number(identity)) is not None:
                return Semiring(add, multiply, _plain(number))
    raise TypeError(f"semiring is a name or a tuple (add, multiply, identity), not {given!r}")


def _plain(number: Any) -> Any:
    return number.item() if hasattr(number, "item") else number


def einsum(
    operands: Sequence[Symbol], text: str, semiring: Semiring | None = None, dense: bool = False
) -> Symbol:
    """A result that must be `dense` holds the semiring's identity where it has no terms."""
    labels, output, sizes = subscripts.parse(text, tuple(each.shape for each in operands))
    order = [*output, *(label for label in sizes if label not in output)]
    shape, inner = tuple(sizes[label] for label in order), range(len(output), len(order))

    def aligned(symbol: Symbol, labels: Sequence[subscripts.Label]) -> Symbol:
        axes = zip(labels, symbol.shape)
        places = [order.index(label) if size == sizes[label] else None for label, size in axes]
        return symbol.placed(tuple(places), shape)

    trace, factors = operands[0].trace, list(map(aligned, operands, labels))
    if semiring is None:
        dtype, sparse = trace.types.common(operands), any(each.sparse for each in operands)
        product = joined("mul", [each.within(dtype) for each in factors])
        result = reduced(trace.kind(trace, product, shape, dtype, sparse), inner)
    else:
        terms = _terms(semiring, factors)
        result = reduced(terms, inner, _reducer(semiring, terms))
        if dense and result.sparse:
            result = result.filled(Literal(semiring.identity))
    return squeezed(result.as_dense() if dense else result, inner)


def _terms(semiring: Semiring, factors: Sequence[Symbol]) -> Symbol:
    """The products, which are present where all their factors are."""
    present = [each.stored for each in factors if each.sparse]
    factors = [each if each.sparse else each.filled() for each in factors]
    terms = reduce(lambda left, right: called(semiring.multiply, left, right), factors)
    terms = spanning(terms, factors)
    if semiring.add in _LOGICAL:
        terms = astype(terms, BOOL)
    elif semiring.add is _OPERATIONS["plus"] and terms.dtype == BOOL:  # as in counting paths
        terms = astype(terms, terms.trace.types.of_sum(BOOL))
    return terms.restricted(joined("and", present)) if present else terms


def _reducer(semiring: Semiring, terms: Symbol) -> Reducer:
    """Its numbers are literals, so that changing one gives another reducer."""
    trace, dtype = terms.trace, terms.dtype
    result = called(semiring.add, *(trace.kind(trace, each, (), dtype) for each in (LEFT, RIGHT)))
    combine = result.within(dtype)
    numbers: dict[Expression, Expression] = {}
    for access in accesses(combine):
        if access.immediate:
            numbers[access] = Literal(_plain(trace.operands[access.operand]))
        elif access not in (LEFT, RIGHT):
            raise TypeError("a semiring's addition may use numbers, but no arrays")
    reducer = Reducer("reduce", substitute(combine, numbers), Literal(semiring.identity))
    return next((each for each in (SUM, PRODUCT, MAX, MIN) if each[1:] == reducer[1:]), reducer)


def matmul(a: Symbol, b: Symbol, semiring: Semiring | None = None, dense: bool = False) -> Symbol:
    """The result is sparse only if both factors are."""
    check_matmul(a.shape, b.shape)
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    text = f"...{rows}k,...k{columns}->...{rows}{columns}"
    return einsum([a, b], text, semiring, dense or not (a.sparse and b.sparse))


def check_matmul(left: tuple[int, ...], right: tuple[int, ...]) -> None:
    shapes = f"matmul of shapes {left} and {right}"
    if not left or not right:
        raise ValueError(f"{shapes}: an operand has no dimensions; multiply by a scalar with *")
    inner = right[-2 if len(right) > 1 else 0]
    if left[-1] != inner:
        raise ValueError(
            f"{shapes}: the left has {left[-1]} columns, but the right has {inner} rows"
        )
    if any(m != n and 1 not in (m, n) for m, n in zip(left[-3::-1], right[-3::-1])):
        raise ValueError(f"{shapes}: their batch dimensions do not broadcast")
