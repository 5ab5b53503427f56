"""An expression at one point: its value, and whether it is present."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import and_, or_
from typing import NamedTuple, TypeAlias

from ust.formats.dtypes import BOOL, DType, accumulator_type

from ..expression import (
    LEFT,
    RIGHT,
    Access,
    Apply,
    Coordinate,
    Expression,
    Literal,
    Reduce,
    Reducer,
    Stored,
    Typed,
    typed_children,
)
from ..kernel.algebra import apply, cast, constant, select
from ..kernel.builder import KernelBuilder
from ..kernel.nodes import TRUE, Expr
from ..support import NEEDS_ALL, NEEDS_ANY, NEEDS_FIRST
from .operands import Operand
from .points import Point


class Total(NamedTuple):
    value: Expr
    found: Expr = TRUE  # whether any term was present


Totals: TypeAlias = Mapping[Reduce, Total]


class Values:
    def __init__(
        self,
        builder: KernelBuilder,
        operands: Mapping[Access, Operand],
        point: Point,
        totals: Totals,
    ) -> None:
        self.builder, self.operands, self.point, self.totals = builder, operands, point, totals
        self._known: dict[tuple[Expression, DType], Expr] = {}

    def value(self, expression: Expression, dtype: DType) -> Expr:
        """Zero where the expression is absent."""
        result = self.if_present(expression, dtype)
        vanishes = isinstance(expression, Apply) and expression.operator in NEEDS_ALL | NEEDS_FIRST
        if vanishes or isinstance(expression, Reduce | Stored):
            return select(self.present(expression), result, constant(0, dtype))
        return result

    def if_present(self, expression: Expression, dtype: DType) -> Expr:
        """Anything where the expression is absent."""
        if (expression, dtype) not in self._known:
            computed = cast(self._compute(expression, dtype), dtype)
            shared = isinstance(expression, Apply)
            self._known[expression, dtype] = self.builder.let("t", computed) if shared else computed
        return self._known[expression, dtype]

    def factors(self, expression: Expression, dtype: DType) -> list[Expr] | None:
        """The two sides of a product that is present, for a fused multiply-add."""
        match expression:
            case Apply("mul", operands):
                return [self.if_present(each, dtype) for each in operands]
            case Apply("mask", (_, value)) if self.present(value) == TRUE:
                return self.factors(value, dtype)
        return None

    def present(self, expression: Expression) -> Expr:
        match expression:
            case Access():
                return self.point.holds(self.operands[expression])
            case Reduce():
                return self.totals[expression].found
            case Typed(value) | Stored(value):
                return self.present(value)
            case Apply("mask", (condition, _)):
                return self.value(condition, BOOL)
            case Apply(operator, operands) if operator in NEEDS_FIRST:
                return self.present(operands[0])
            case Apply(operator, operands) if operator in NEEDS_ALL | NEEDS_ANY:
                return reduce(and_ if operator in NEEDS_ALL else or_, map(self.present, operands))
        return TRUE

    def _compute(self, expression: Expression, dtype: DType) -> Expr:
        match expression:
            case Access():
                return self.point.value(self.operands[expression])
            case Literal(value):
                return constant(value, dtype)
            case Coordinate(index):
                return self.point.coordinates[index]
            case Reduce():
                return self.totals[expression].value
            case Stored():
                return TRUE
            case Typed(value, own):
                return cast(self.value(value, accumulator_type(own)), own)
            case Apply("mask", (_, value)):
                return self.value(value, dtype)
            case Apply(operator):
                return apply(operator, *self._operands(expression, dtype))
        raise TypeError(f"a kernel cannot compute {expression}")

    def _operands(self, expression: Apply, dtype: DType) -> Iterator[Expr]:
        read = self.if_present if expression.operator in NEEDS_ALL else self.value
        return (read(*each) for each in typed_children(expression, dtype))


def combined(builder: KernelBuilder, reducer: Reducer, left: Expr, right: Expr) -> Expr:
    match reducer.combine:
        case Apply(operator, operands) if operands == (LEFT, RIGHT):
            return apply(operator, left, right)
    return _Arguments(builder, {LEFT: left, RIGHT: right}).value(reducer.combine, left.type.dtype)


class _Arguments(Values):
    def __init__(self, builder: KernelBuilder, given: Mapping[Expression, Expr]) -> None:
        super().__init__(builder, {}, Point(), {})
        self.given = given

    def present(self, expression: Expression) -> Expr:
        return TRUE if expression in self.given else super().present(expression)

    def _compute(self, expression: Expression, dtype: DType) -> Expr:
        return self.given.get(expression) or super()._compute(expression, dtype)
