"""Reverse-mode differentiation of index notation, into index notation.

An adjoint is kept as a flat product with its sums still pending, so that the planner may order it,
and so that an absent factor cancels whatever its neighbours hold. Complex values follow torch: an
adjoint is multiplied by the conjugate of a derivative.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from ust.formats.axes import Dimension
from ust.formats.dtypes import DType, accumulator_type

from .expression import (
    MAX,
    MIN,
    PRODUCT,
    SUM,
    Access,
    Apply,
    Expression,
    Extent,
    Literal,
    Reduce,
    Stored,
    Typed,
    flattened,
    joined,
    masked,
)
from .peaks import idle_peaks
from .slopes import Part, compared, inverse, lifted, only, op, slopes


class _Node(NamedTuple):
    """The same expression has another value in surroundings of another type."""

    expression: Expression
    dtype: DType


class _Term(NamedTuple):
    factors: tuple[Expression, ...]
    pending: tuple[Dimension, ...] = ()  # the indices that it is still to be summed over

    def product(self) -> Expression:
        scale = math.prod(each.value for each in self.factors if isinstance(each, Literal))
        rest = [each for each in self.factors if not isinstance(each, Literal)]
        return joined("mul", rest if scale == 1 else [*rest, Literal(scale)])

    def summed(self) -> Expression:
        product = self.product()
        varying = tuple(index for index in self.pending if index in product.free)
        counts = [Extent(index) for index in self.pending if index not in varying]
        return joined("mul", [Reduce(product, varying) if varying else product, *counts])

    def through(self, operator: str) -> "_Term":
        """After a linear operator."""
        return _Term((op(operator, self.product()),), self.pending)


class Adjoints(NamedTuple):
    values: dict[Access, Expression]  # each varies with no index that its access lacks
    dtype: DType  # what they are computed in


def adjoints(
    value: Expression,
    dtype: DType,
    indices: Iterable[Dimension],
    cotangent: Expression,
    operand: str,
    known: Mapping[Expression, Expression],
) -> Adjoints:
    """The gradient of `sum[indices](cotangent * value)` at each access of an operand.

    `known` offers cheaper ways to read some nodes, such as the result that has been computed.
    """
    root = _Node(value, accumulator_type(dtype))
    order = _dependents(root, operand)
    working = np.result_type(root.dtype, *(node.dtype for node in order))
    rules = _Rules(working, {_Node(key, root.dtype): each for key, each in known.items()})
    terms: dict[_Node, list[_Term]] = defaultdict(list)
    terms[root] = [_Term((cotangent,), tuple(each for each in indices if each not in value.free))]
    found: dict[Access, list[Expression]] = defaultdict(list)
    for node in reversed(order):
        own = _merged(terms.pop(node, []))
        if isinstance(node.expression, Access):
            found[node.expression] += [term.summed() for term in own]
            continue
        if own and isinstance(node.expression, Reduce):  # it may bind a pending index again
            own = [_Term(tuple(flattened("mul", joined("add", [each.summed() for each in own]))))]
        for term in own:
            for child, (factors, pending) in rules.pull(node, term):
                lost = [each for each in node.expression.free if each not in child.expression.free]
                terms[child].append(_Term(factors, (*pending, *lost)))
    return Adjoints({key: joined("add", each) for key, each in found.items() if each}, working)


def _dependents(root: _Node, operand: str) -> list[_Node]:
    """The inexact nodes that vary with an operand, children first."""
    order: list[_Node] = []
    idle = idle_peaks(root.expression)

    @cache
    def visit(node: _Node) -> bool:
        expression, dtype = node
        if dtype.kind not in "fc" or isinstance(expression, Stored) or expression in idle:
            return False
        children = expression.children
        if isinstance(expression, Typed):
            dtype = accumulator_type(expression.dtype)
        elif isinstance(expression, Apply) and expression.operator in ("mask", "select"):
            children = children[1:]
        varying = [visit(_Node(child, dtype)) for child in children]
        if any(varying) or (isinstance(expression, Access) and expression.operand == operand):
            order.append(node)
            return True
        return False

    visit(root)
    return order


def _merged(terms: list[_Term]) -> list[_Term]:
    """One term for each set of pending indices, so that shared nodes are passed through once."""
    groups: dict[frozenset[Dimension], list[_Term]] = defaultdict(list)
    for term in terms:
        groups[frozenset(term.pending)].append(term)
    return [
        _Term((joined("add", [each.product() for each in (first, *rest)]),), first.pending)
        if rest
        else first
        for first, *rest in groups.values()
    ]


class _Rules(NamedTuple):
    working: DType
    known: Mapping[_Node, Expression]

    def pull(self, node: _Node, term: _Term) -> Iterator[tuple[_Node, _Term]]:
        """What a term of a node's adjoint adds to those of its children."""
        expression, dtype = node
        result = self.known.get(node, expression)
        match expression:
            case Typed(value, inner):
                to_real = dtype.kind == "c" and inner.kind != "c"
                yield (
                    _Node(value, accumulator_type(inner)),
                    term.through("real") if to_real else term,
                )
            case Reduce(value, indices):
                unused = tuple(index for index in indices if index not in value.free)
                scaled = self._times(term, _reduction_slope(expression, result, dtype), dtype)
                yield _Node(value, dtype), scaled._replace(pending=unused)
            case Apply("mul"):
                factors = flattened("mul", expression)
                for factor, count in Counter(factors).items():
                    others: list[Part] = [count, *factors]
                    others.remove(factor)
                    yield _Node(factor, dtype), self._times(term, others, dtype)
            case Apply("conj" | "real" | "imag" | "abs" | "sign" as name, (x,)) if (
                dtype.kind == "c"
            ):
                yield _Node(x, dtype), self._not_holomorphic(name, x, term, dtype)
            case Apply("divide", (x, Apply("add", (Literal(1), Apply("exp", (power,)))) as below)):
                # A sigmoid, whose `exp` may overflow. Link by link, that gives 0 * inf.
                share = inverse(op("add", 1, op("exp", op("neg", power))))
                yield _Node(x, dtype), self._times(term, [inverse(below)], dtype)
                yield _Node(power, dtype), self._times(term, [-1, result, share], dtype)
            case Apply(_, operands):
                for operand, slope in zip(operands, slopes(expression, result, dtype)):
                    if slope is not None:
                        yield _Node(operand, dtype), self._times(term, slope, dtype)

    def _times(self, term: _Term, slope: Iterable[Part], dtype: DType) -> _Term:
        factors = [lifted(each) for each in slope]
        if dtype.kind == "c":
            factors = list(map(_conjugate, factors))
        if dtype != self.working:
            factors = [
                each if isinstance(each, Literal) else Typed(each, dtype) for each in factors
            ]
        return _Term((*term.factors, *factors), term.pending)

    def _not_holomorphic(self, operator: str, x: Expression, term: _Term, dtype: DType) -> _Term:
        direction = op("conj", op("sign", x))
        match operator:
            case "conj" | "real":
                return term.through(operator)
            case "imag":
                return self._times(term.through("real"), [-1j], dtype)
            case "abs":
                return self._times(term.through("real"), [direction], dtype)
        across = self._times(term, [op("sign", x)], dtype).through("imag")
        nonzero = only(compared("ne", x, 0, dtype))
        return self._times(across, [-1j, direction, nonzero, inverse(op("abs", x))], dtype)


def _conjugate(factor: Expression) -> Expression:
    match factor:
        case Literal(value):
            return Literal(value.conjugate())
        case Apply("conj", (inner,)):
            return inner
        case Apply("mask", (_, Literal(1))):
            return factor
    return op("conj", factor)


def _reduction_slope(node: Reduce, result: Expression, dtype: DType) -> list[Expression]:
    x, reducer = node.value, node.reducer
    if reducer == SUM:
        return []

    def total(condition: Expression, value: Part) -> Expression:
        return Reduce(masked(op("and", Stored(x), condition), lifted(value)), node.indices)

    if reducer in (MAX, MIN):  # ties share equally
        chosen = compared("eq", x, result, dtype)
        return [only(op("and", Stored(x), chosen)), inverse(total(chosen, 1))]
    if reducer != PRODUCT:
        raise NotImplementedError(
            f"the reducer `{reducer.name}` has no derivative: only sum, prod, max and min do; "
            "detach the operands, or call under `torch.no_grad()`"
        )
    # The product of the others. With two zeros it is zero, but its own derivative is not.
    zero = compared("eq", x, 0, dtype)
    nonzeros = Reduce(masked(Stored(x), op("select", zero, 1, x)), node.indices, PRODUCT)
    alone, paired = (compared("eq", total(zero, 1), count, dtype) for count in (1, 2))
    other_zero = op("select", alone, 1, op("select", paired, op("sub", total(zero, x), x), 0))
    at_zero = op("mul", nonzeros, other_zero)
    return [masked(Stored(x), op("select", zero, at_zero, op("divide", result, x)))]
