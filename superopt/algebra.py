"""Expressions in the e-graph's normal form.

The algebra is one of values alone, in which an absent entry is zero. The two places where absence
shows, `Stored` and a reduction that skips, get it as an explicit condition on the way in. A mask
becomes a factor, so the rules for products move it like any other.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ust.codegen import expression as notation
from ust.codegen.expression import Access, Apply, Expression, Literal, Reduce, Stored, Typed
from ust.codegen.support import NEEDS_ALL, NEEDS_ANY, NEEDS_FIRST, is_sparse
from ust.formats.axes import Dimension
from ust.formats.dtypes import BOOL, INT64, DType, accumulator_type

from .egraph import LEAF, PRODUCT, SUM, EGraph, Labels, Node, Ref
from .program import Program, domain_of, indices_over, size_of

RECIPROCAL = "reciprocal"
INDICATOR = "indicator"  # one where its operand, a condition, holds; absent elsewhere
REDUCE = "reduce"  # of a value, where a condition holds if there is one; its detail is the reducer
CAST, STORED = "cast", "stored"
RINGS = "fci"  # the kinds of type whose sums and products the rules may rearrange
_MOST_POWER = 4  # that is written as a product


@dataclass(frozen=True, eq=False)
class Cancelling(Expression):
    """A sum that a rewrite has made, whose terms may be far larger than it is."""

    terms: tuple[Expression, ...]

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.terms

    def with_children(self, children: tuple[Expression, ...]) -> Expression:
        return Cancelling(children)

    def __str__(self) -> str:
        return f"guarded({' + '.join(map(str, self.terms))})"


class Pattern(NamedTuple):
    """The stored slots of a sparse operand, with these for the access's own indices."""

    access: Access
    indices: Labels

    def renamed(self, names: Mapping[int, int]) -> "Pattern":
        return Pattern(self.access, tuple([names[index] for index in self.indices]))


class Algebra(EGraph):
    def __init__(self, sparse: Collection[str]) -> None:
        super().__init__()
        self.sparse = sparse
        self._names: dict[Dimension, int] = {}
        self._added: dict[tuple[Expression, DType], Ref] = {}

    def label(self, index: Dimension) -> int:
        return self._names.setdefault(index, self.fresh())

    def indices(self, ref: Ref) -> tuple[Dimension, ...]:
        """Those in the slots of something that was added."""
        names = {label: index for index, label in self._names.items()}
        return tuple(names[label] for label in self.find(ref).indices)

    def add_results(self, program: Program) -> list[Ref]:
        return [self.add(each.value, accumulator_type(each.dtype)) for each in program.results]

    def add(self, expression: Expression, dtype: DType) -> Ref:
        if (expression, dtype) not in self._added:
            self._added[expression, dtype] = self._translate(expression, dtype)
        return self._added[expression, dtype]

    def _translate(self, expression: Expression, dtype: DType) -> Ref:
        match expression:
            case Typed(value, inner):
                ref = self.add(value, accumulator_type(inner))
                unchanged = inner == dtype
                return ref if unchanged else self.insert(Node(CAST, dtype, (ref,), (), inner))
            case Stored(Access(operand) as access) if operand in self.sparse:
                return self.insert(Node(STORED, dtype, (self.add(access, BOOL),)))
            case Stored(value):
                return self.add(Typed(presence(value, self.sparse) or Literal(1), BOOL), dtype)
            case Cancelling(terms):
                return self.sum([self.add(term, dtype) for term in terms], dtype, cancels=True)
            case Reduce():
                return self._reduction(expression, dtype)
            case Apply(operator):
                operands = [self.add(*each) for each in notation.typed_children(expression, dtype)]
                return self._application(operator, operands, dtype)
        names = indices_over(map(domain_of, expression.free))
        leaf = self.leaf(notation.rename(expression, dict(zip(expression.free, names))), dtype)
        return leaf.renamed(dict(enumerate(map(self.label, expression.free))))

    def _reduction(self, reduction: Reduce, dtype: DType) -> Ref:
        value, bound = reduction.value, tuple(map(self.label, reduction.indices))
        domains = dict(zip(bound, map(domain_of, reduction.indices)))
        if reduction.reducer == notation.SUM and dtype.kind in RINGS:
            return self.product([self.add(value, dtype)], dtype, domains)
        condition = presence(value, self.sparse)
        if isinstance(value, Apply) and value.operator == "mask":
            value = value.operands[1]
        operands = self.add(value, dtype), *([self.add(condition, BOOL)] if condition else [])
        if not set(bound) <= {index for operand in operands for index in operand.indices}:
            raise NotImplementedError(f"{reduction} binds an index that its value lacks")
        return self.insert(Node(REDUCE, dtype, operands, bound, reduction.reducer))

    def _application(self, operator: str, refs: Sequence[Ref], dtype: DType) -> Ref:
        application: Any = (operator, *refs) if dtype.kind in RINGS else ()
        match application:
            case ("add", *terms):
                return self.insert(Node(SUM, dtype, tuple(terms), (), False))
            case ("sub", left, right):
                return self.insert(Node(SUM, dtype, (left, self.scaled(right, -1)), (), False))
            case ("neg", value):
                return self.scaled(value, -1)
            case ("mul", *factors):
                return self.product(factors, dtype)
            case ("divide", numerator, divisor):
                return self.product([numerator, self.apply(RECIPROCAL, divisor)], dtype)
            case ("mask", condition, value):
                indicator = self.insert(Node(INDICATOR, dtype, (condition,)))
                return self.product([indicator, value], dtype)
            case ("power", base, exponent) if (n := self.integer(exponent) or 0) > 0:
                if n <= _MOST_POWER:
                    return self.product([base] * n, dtype)
        return self.insert(Node(operator, dtype, tuple(refs)))

    def leaf(self, expression: Expression, dtype: DType) -> Ref:
        if isinstance(expression, Literal) and _is_whole(expression.value) and expression.value:
            expression = Literal(int(expression.value.real))
        return self.insert(Node(LEAF, dtype, detail=expression))

    def dtype(self, ref: Ref) -> DType:
        return self.classes[self.find(ref).id].nodes[0].dtype

    def apply(self, operator: str, operand: Ref) -> Ref:
        return self.insert(Node(operator, self.dtype(operand), (operand,)))

    def integer(self, ref: Ref) -> int | None:
        """Small whole numbers are the only constants that fold, since they do so exactly."""
        if ref.indices:
            return None
        values = (n.detail.value for n in self.stored(ref, LEAF) if isinstance(n.detail, Literal))
        return next((int(value.real) for value in values if value and _is_whole(value)), None)

    def scaled(self, ref: Ref, factor: int) -> Ref:
        return self.product([self.leaf(Literal(factor), self.dtype(ref)), ref], self.dtype(ref))

    def product(
        self, factors: Iterable[Ref], dtype: DType, bound: Mapping[int, str] | None = None
    ) -> Ref:
        """Summed over `bound`, which gives the domain of each index."""
        kept: list[Ref] = []
        coefficient, bound = 1, bound or {}
        for factor in map(self.find, factors):
            if (number := self.integer(factor)) is not None:
                coefficient *= number
            elif factor not in kept or not self.stored(factor, INDICATOR):
                kept.append(factor)
        used = {index for factor in kept for index in factor.indices}
        kept += [self.leaf(size_of(bound[index]), dtype) for index in bound if index not in used]
        if coefficient != 1 or not kept:
            kept.append(self.leaf(Literal(coefficient), dtype))
        summed = tuple(index for index in bound if index in used)
        if len(kept) == 1 and not summed:
            return kept[0]
        return self.insert(Node(PRODUCT, dtype, tuple(kept), summed))

    def sum(self, terms: Iterable[Ref], dtype: DType, cancels: bool = False) -> Ref:
        collected = [self.scaled(term, n) for term, n in Counter(map(self.find, terms)).items()]
        if len(collected) == 1:
            return collected[0]
        return self.insert(Node(SUM, dtype, tuple(collected), (), cancels))

    def supports(self) -> dict[int, frozenset[Pattern]]:
        """For each class, by its slots, the patterns outside any one of which it is zero."""
        found: dict[int, frozenset[Pattern]] = dict.fromkeys(self.classes, frozenset())
        growing = bool(self.sparse)
        while growing:
            growing = False
            for id, each in self.classes.items():
                for node in each.nodes:
                    if within := self._support(node, found):
                        slots = {index: n for n, index in enumerate(self.owner(node).indices)}
                        new = {p.renamed(slots) for p in within if slots.keys() >= set(p.indices)}
                        growing |= not new <= found[id]
                        found[id] |= new
        return found

    def _support(self, node: Node, known: Mapping[int, frozenset[Pattern]]) -> set[Pattern]:
        if isinstance(access := node.detail, Access) and access.operand in self.sparse:
            return {Pattern(access, tuple(range(len(access.free))))} if access.free else set()
        parts = operand_supports(node, known)
        if node.operator in (PRODUCT, CAST, STORED, INDICATOR) or node.operator in NEEDS_ALL:
            return set().union(*parts)
        if node.operator == SUM or node.operator in NEEDS_ANY:
            return set.intersection(*parts)
        return parts[0] if node.operator in NEEDS_FIRST else set()


def operand_supports(node: Node, known: Mapping[int, frozenset[Pattern]]) -> list[set[Pattern]]:
    """In the node's own indices."""
    return [
        {pattern.renamed(dict(enumerate(indices))) for pattern in known[id]}
        for id, indices in node.operands
    ]


def _is_whole(value: complex) -> bool:
    return not value.imag and math.isfinite(value.real) and value.real % 1 == 0 and abs(value) < 128


def presence(expression: Expression, sparse: Collection[str]) -> Expression | None:
    """The condition under which `expression` is present, or None if it always is."""
    match expression:
        case Access(operand) if operand in sparse:
            return Stored(expression)
        case Typed(value) | Stored(value) | Apply("divide", (value, _)):
            return presence(value, sparse)
        case Apply("mask", (condition, _)):
            return condition
        case Reduce(term, indices) if is_sparse(term, expression.free, sparse):
            ones = notation.masked(presence(term, sparse) or Literal(1), Literal(1))
            return Typed(Reduce(ones, tuple(each for each in indices if each in ones.free)), INT64)
        case Apply(operator, operands) if operator in NEEDS_ALL or operator in NEEDS_ANY:
            parts = [presence(operand, sparse) for operand in operands]
            if operator in NEEDS_ALL or None not in parts:
                return _joined("and" if operator in NEEDS_ALL else "or", parts)
    return None


def _joined(operator: str, parts: Sequence[Expression | None]) -> Expression | None:
    distinct = list(dict.fromkeys(filter(None, parts)))
    return notation.joined(operator, distinct) if distinct else None
