"""What the planner needs to see in an expression: its factors, and types that matter."""

from collections.abc import Callable, Collection, Sequence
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
    typed_children,
)
from ust.formats.dtypes import DType, accumulator_type


def without_idle_casts(
    expression: Expression, dtype: DType, type_of: Callable[[Access], DType]
) -> Expression:
    done: dict[tuple[Expression, DType], Expression] = {}

    def visit(node: Expression, around: DType) -> Expression:
        if (node, around) not in done:
            result = node.with_children(
                tuple(visit(*each) for each in typed_children(node, around))
            )
            match result:
                case Typed(value, own) if own == around == accumulator_type(own):
                    result = value
                case Typed(Access() as value, own) if own == type_of(value):
                    result = value
                case Stored(Typed(value)):
                    result = Stored(value)
            done[node, around] = result
        return done[node, around]

    return visit(expression, dtype)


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
        return masked(joined("and", self.conditions), value) if self.conditions else value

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


def hoisted(reduction: Reduce) -> Expression:
    """The reduction, with whatever does not vary within it moved outside."""
    product = Product.of(reduction.value, splits=reduction.reducer == SUM)

    def varies(part: Expression) -> bool:
        return not set(part.free).isdisjoint(reduction.indices)

    if reduction.reducer == SUM:
        inside, outside = ([p for p in product.parts if varies(p.term) == each] for each in (1, 0))
    else:
        inside = [Product((), product.factors)]
        inside += [Product((each,), ()) for each in product.conditions if varies(each)]
        outside = [Product((each,), ()) for each in product.conditions if not varies(each)]
    if not (outside and inside):
        return reduction
    inner = Reduce(Product.joining(inside).term, reduction.indices, reduction.reducer)
    if set(inner.free) != set(reduction.free):
        return reduction
    around = Product.joining([*outside, Product((), (inner,))])
    if around.conditions:  # which would otherwise make an empty reduction present
        around = around._replace(conditions=(*around.conditions, Stored(inner)))
    return around.term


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
