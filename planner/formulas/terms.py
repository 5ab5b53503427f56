"""What the planner needs to see in an expression: its factors, and types that matter."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

from ust.codegen.expression import (
    SUM,
    Access,
    Apply,
    Expression,
    Literal,
    Reduce,
    Stored,
    Typed,
    accesses,
    flattened,
    joined,
    masked,
    nodes,
    outer_reductions,
    substitute,
    typed_children,
)
from ust.formats.dtypes import DType, accumulator_type


def without_idle_casts(
    expression: Expression, dtype: DType, type_of: Callable[[Access], DType]
) -> Expression:
    @cache
    def visit(node: Expression, around: DType, numeric: DType) -> Expression:
        """What `Stored` asks about is simplified as it is where its value is used."""
        around = numeric if isinstance(node, Stored) else around
        inner = accumulator_type(node.dtype) if isinstance(node, Typed) else numeric
        children = (visit(*each, inner) for each in typed_children(node, around))
        match result := node.with_children(tuple(children)):
            case Typed(value, own) if own == around == accumulator_type(own):
                return value
            case Typed(Access() as value, own) if own == type_of(value):
                return value
            case Stored(Typed(value)):
                return Stored(value)
        return result

    return visit(expression, dtype, dtype)


def with_bare_presence(expression: Expression) -> Expression:
    """A reduction that is only asked whether it is present need not compute its terms."""
    asked = {node.value for node in nodes(expression) if isinstance(node, Stored)}
    hidden = substitute(expression, {Stored(each): Literal(1) for each in asked})
    idle = (each for each in asked - set(nodes(hidden)) if isinstance(each, Reduce))
    bare = {Stored(each): Stored(Reduce(Stored(each.value), each.indices)) for each in idle}
    return substitute(expression, bare)


class Product(NamedTuple):
    """A term that is the product of `factors` where all `conditions` hold, and else absent."""

    conditions: tuple[Expression, ...]
    factors: tuple[Expression, ...]

    @classmethod
    def of(cls, term: Expression, splits: bool = True) -> "Product":
        """Unless it `splits`, whatever is under the masks is one factor."""
        match term:
            case Apply("mask", (condition, value)):
                # A mask makes an absent value a zero that is present, which only a sum ignores.
                inner = cls.of(value) if splits else cls((), (value,))
                conditions = (*flattened("and", condition), *inner.conditions)
                return cls(tuple(dict.fromkeys(conditions)), inner.factors)
            case Apply("mul", (left, right)) if splits:
                first, second = cls.of(left), cls.of(right)
                conditions = (*first.conditions, *second.conditions)
                return cls(tuple(dict.fromkeys(conditions)), first.factors + second.factors)
        return cls((), (term,))

    @property
    def term(self) -> Expression:
        value = joined("mul", self.factors) if self.factors else Literal(1)
        if not self.conditions:
            return value
        # A mask is present wherever its conditions hold, so they have to ask for the factors too.
        asked = (Stored(factor) for factor in self.factors if factor.free)
        return masked(joined("and", list(dict.fromkeys([*self.conditions, *asked]))), value)

    @property
    def parts(self) -> list["Product"]:
        """Each factor, with the conditions that only repeat it; then the other conditions."""
        repeats = {Stored(factor): factor for factor in self.factors}
        others = (Product((each,), ()) for each in self.conditions if each not in repeats)
        return [*(Product((), (factor,)) for factor in self.factors), *others]

    @classmethod
    def joining(cls, parts: Sequence["Product"]) -> "Product":
        conditions = tuple(each for part in parts for each in part.conditions)
        return cls(conditions, tuple(each for part in parts for each in part.factors))


def hoisted(value: Expression, dtype: DType) -> Expression:
    """With whatever does not vary within a reduction moved outside it."""
    return substitute(value, {each: _hoisted(each) for each in outer_reductions(value, dtype)})


def _hoisted(reduction: Reduce) -> Expression:
    product = Product.of(reduction.value, splits=reduction.reducer == SUM)
    parts = product.parts if reduction.reducer == SUM else Product(product.conditions, ()).parts
    inside = [part for part in parts if not set(part.term.free).isdisjoint(reduction.indices)]
    outside = [part for part in parts if part not in inside]
    if not (outside and inside):
        return reduction
    term = Product.joining(inside).term
    if reduction.reducer != SUM:
        term = masked(joined("and", Product.joining(inside).conditions), *product.factors)
    inner = Reduce(term, reduction.indices, reduction.reducer)
    if set(inner.free) != set(reduction.free):
        return reduction
    return Product.joining([*outside, Product((), (inner,))]).term


def is_linear(reduction: Reduce, operands: Collection[str]) -> bool:
    """Whether splitting an entry of these operands in two would leave the reduction as it is."""
    product = Product.of(reduction.value)

    def reads(part: Expression) -> bool:
        return any(each.operand in operands for each in accesses(part))

    read = [each for each in product.factors if reads(each)]
    tested = [each for each in product.conditions if reads(each)]
    only_stored = all(isinstance(each, Stored) and each.value in read for each in tested)
    return (
        reduction.reducer == SUM and len(read) == 1 and isinstance(read[0], Access) and only_stored
    )
