"""The derivative of each scalar operator. Where there is none, the choice is torch's."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ust.formats.dtypes import DType

from .expression import Apply, Expression, Literal, Typed, masked

Part: TypeAlias = Expression | complex
# A product, as its factors. None is a slope of zero.
Slope: TypeAlias = Sequence[Part] | None

FLAT = frozenset(
    {"floor", "ceil", "trunc", "rint", "floor_divide", "sign"}
    | {"lt", "le", "eq", "ne", "and", "or", "xor"}
)


def lifted(part: Part) -> Expression:
    return part if isinstance(part, Expression) else Literal(part)


def op(operator: str, *operands: Part) -> Expression:
    return Apply(operator, tuple(map(lifted, operands)))


def compared(operator: str, left: Part, right: Part, dtype: DType) -> Expression:
    return Typed(op(operator, left, right), dtype)


def only(condition: Expression) -> Expression:
    """A factor that is absent where the condition is false, so that it cancels even a NaN."""
    return masked(condition, Literal(1))


def negated(condition: Expression) -> Expression:
    return op("xor", condition, True)


def inverse(x: Expression) -> Expression:
    return op("divide", 1, x)


def _square(x: Expression) -> Expression:
    return op("mul", x, x)


def _root(x: Expression, operator: str, constant: float) -> Expression:
    return op("sqrt", op(operator, constant, x))


# Of `y = f(x)`.
_UNARY: dict[str, Callable[[Expression, Expression], Slope]] = {
    "neg": lambda x, y: [-1],
    "abs": lambda x, y: [op("sign", x)],
    "conj": lambda x, y: [],
    "real": lambda x, y: [],
    "imag": lambda x, y: None,
    "sqrt": lambda x, y: [0.5, inverse(y)],
    "cbrt": lambda x, y: [1 / 3, inverse(_square(y))],
    "exp": lambda x, y: [y],
    "exp2": lambda x, y: [math.log(2), y],
    "expm1": lambda x, y: [op("add", y, 1)],
    "log": lambda x, y: [inverse(x)],
    "log2": lambda x, y: [1 / math.log(2), inverse(x)],
    "log10": lambda x, y: [1 / math.log(10), inverse(x)],
    "log1p": lambda x, y: [inverse(op("add", x, 1))],
    "sin": lambda x, y: [op("cos", x)],
    "cos": lambda x, y: [-1, op("sin", x)],
    "tan": lambda x, y: [op("add", 1, _square(y))],
    "sinh": lambda x, y: [op("cosh", x)],
    "cosh": lambda x, y: [op("sinh", x)],
    "tanh": lambda x, y: [op("sub", 1, _square(y))],
    "asin": lambda x, y: [inverse(_root(_square(x), "sub", 1))],
    "acos": lambda x, y: [-1, inverse(_root(_square(x), "sub", 1))],
    "atan": lambda x, y: [inverse(op("add", 1, _square(x)))],
    "asinh": lambda x, y: [inverse(_root(_square(x), "add", 1))],
    "acosh": lambda x, y: [inverse(_root(x, "add", 1)), inverse(_root(x, "add", -1))],
    "atanh": lambda x, y: [inverse(op("sub", 1, _square(x)))],
    "erf": lambda x, y: [2 / math.sqrt(math.pi), op("exp", op("neg", _square(x)))],
}


def _power(a: Expression, b: Expression, y: Expression, dtype: DType) -> tuple[Slope, Slope]:
    if isinstance(b, Literal):
        lower = a if b.value == 2 else op("power", a, b.value - 1)
        return [b, lower] if b.value else None, None
    constant = op("and", compared("eq", a, 0, dtype), compared("le", 0, op("real", b), dtype))
    return (
        [only(compared("ne", b, 0, dtype)), b, op("power", a, op("sub", b, 1))],
        [only(negated(constant)), y, op("log", a)],
    )


def _extreme(own: Expression, other: Expression, largest: bool, dtype: DType) -> Slope:
    """Ties share equally. In `max(x, 0)` the zero takes all, which makes it torch's ReLU."""
    low, high = (own, other) if largest else (other, own)
    if largest and other == Literal(0):
        return [only(negated(compared("le", low, high, dtype)))]
    share = op("select", compared("eq", own, other, dtype), 0.5, 1)
    return [only(negated(compared("lt", low, high, dtype))), share]


def _atan2(a: Expression, b: Expression) -> tuple[Slope, Slope]:
    scale = inverse(op("add", _square(a), _square(b)))
    return [b, scale], [-1, a, scale]


# Of `y = f(a, b)`, computed in type `t`.
_BINARY: dict[str, Callable[[Expression, Expression, Expression, DType], tuple[Slope, Slope]]] = {
    "add": lambda a, b, y, t: ([], []),
    "sub": lambda a, b, y, t: ([], [-1]),
    "divide": lambda a, b, y, t: ([inverse(b)], [-1, y, inverse(b)]),
    "remainder": lambda a, b, y, t: ([], [-1, op("floor_divide", a, b)]),
    "fmod": lambda a, b, y, t: ([], [-1, op("trunc", op("divide", a, b))]),
    "power": _power,
    "max": lambda a, b, y, t: (_extreme(a, b, True, t), _extreme(b, a, True, t)),
    "min": lambda a, b, y, t: (_extreme(a, b, False, t), _extreme(b, a, False, t)),
    "atan2": lambda a, b, y, t: _atan2(a, b),
    "hypot": lambda a, b, y, t: ([a, inverse(y)], [b, inverse(y)]),
    "copysign": lambda a, b, y, t: ([op("sign", a), op("sign", y)], None),
    "mask": lambda a, b, y, t: (None, [only(a)]),
}


def slopes(node: Apply, result: Expression, dtype: DType) -> Sequence[Slope]:
    """One for each operand. `result` has the node's value, and may be cheaper to read."""
    match node:
        case Apply(operator, operands) if operator in FLAT:
            return [None] * len(operands)
        case Apply("select", (condition, _, _)):
            return None, [only(condition)], [only(negated(condition))]
        case Apply(operator, (x,)) if operator in _UNARY:
            return [_UNARY[operator](x, result)]
        case Apply(operator, (a, b)) if operator in _BINARY:
            return _BINARY[operator](a, b, result, dtype)
    raise NotImplementedError(f"`{node.operator}` has no derivative")
