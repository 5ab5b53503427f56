"""Elementwise operations. A result is sparse exactly when absent inputs give zero."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Literal

import numpy as np

from ust.formats.dtypes import BOOL, INT64, UINT64, DType, accumulator_type, holds, is_half

from ..expression import Apply, Expression, Typed, joined, masked
from ..kernel.operators import COMPARISONS, OPERATORS
from ..support import NEEDS_ALL, NEEDS_FIRST
from .symbols import Symbol, broadcast

Function = Callable[..., Symbol]

_FLOAT64 = np.dtype(np.float64)
_KINDS = {"b": "booleans", "i": "integers", "u": "integers", "f": "floats", "c": "complex values"}


def apply(operator: str, operands: Sequence[Symbol], dtype: DType, name: str) -> Symbol:
    """One of the kernel IR's operators, on operands cast to `dtype`. Users know it as `name`."""
    trace, kind = operands[0].trace, accumulator_type(dtype).kind
    if kind not in OPERATORS[operator].kinds:
        raise TypeError(f"{name} is not defined for {_KINDS[kind]}; cast them with astype")
    operands = broadcast(*operands)
    parts = tuple(_operand(each, dtype, operator in COMPARISONS) for each in operands)
    value: Expression = Apply(operator, parts)
    if (result := OPERATORS[operator].result(dtype)) != dtype or operator in COMPARISONS:
        value = Typed(value, dtype)
    sparse = [each for each in operands if each.sparse]
    if operator in NEEDS_ALL | NEEDS_FIRST:
        sources = sparse if operator in NEEDS_ALL or operands[0].sparse else []
    elif operator in ("floor_divide", "remainder"):  # an absent numerator gives zero
        sources = [each for each in operands[:1] if each.sparse]
    else:
        sources = sparse if sparse and _keeps_zero(operator, operands, dtype) else []
    shape = max((each.shape for each in operands), key=len)
    return _present_with(sources, trace.kind(trace, value, shape, result))


def _operand(symbol: Symbol, dtype: DType, is_compared: bool) -> Expression:
    if type(symbol.number) is int and dtype.kind in "iu":
        if not holds(dtype, number := symbol.trace.read(symbol), number + 1):
            raise OverflowError(f"{number} does not fit {dtype}; cast the other operand first")
    if is_compared and is_half(dtype) and symbol.number is not None:
        return Typed(symbol.expression, dtype)  # rounded, so that it can equal a stored half
    return symbol.within(dtype)


def _keeps_zero(operator: str, operands: Sequence[Symbol], dtype: DType) -> bool:
    numbers = [0 if each.sparse else each.trace.read(each) for each in operands]
    if any(number is None for number in numbers):
        return False
    with np.errstate(all="ignore"):
        arguments = (
            np.array(each).astype(dtype).astype(accumulator_type(dtype)) for each in numbers
        )
        return not OPERATORS[operator].function(*arguments)


def _present_with(sources: Sequence[Symbol], result: Symbol) -> Symbol:
    """`result`, which is zero wherever all the sources are absent."""
    if not sources:
        return result
    if result.trace.is_everywhere(result.expression):
        return result.restricted(joined("or", [*dict.fromkeys(each.stored for each in sources)]))
    return replace(result, sparse=True)


def _function(
    operator: str, name: str, typed: Literal["common", "inexact", "logical"] = "common"
) -> Function:
    """`typed` is "inexact" if integers become floats, and "logical" if all becomes bool."""

    def function(*operands: Symbol) -> Symbol:
        trace = operands[0].trace
        dtype = BOOL if typed == "logical" else trace.types.common(operands)
        dtype = trace.types.inexact(dtype) if typed == "inexact" else dtype
        return apply(operator, operands, dtype, name)

    function.__name__ = name
    return function


def _needs_uint64(x: Symbol) -> bool:
    return 2**63 <= x.trace.read(x) < 2**64 if type(x.number) is int else x.dtype == UINT64


def _comparison(operator: str, name: str, swaps: bool = False) -> Function:
    def function(x: Symbol, y: Symbol) -> Symbol:
        dtype = x.trace.types.common([x, y])
        for each in (x, y):
            if type(each.number) is int and dtype.kind in "iu":
                number = x.trace.read(each)
                wider = [dtype] if dtype == UINT64 else [dtype, INT64]
                dtype = next((wide for wide in wider if holds(wide, number, number + 1)), _FLOAT64)
        operands = [y, x] if swaps else [x, y]
        result = apply(operator, operands, dtype, name)
        signed = [each for each in operands if each.dtype.kind == "i" and each.number is None]
        if dtype.kind != "f" or not signed or not any(map(_needs_uint64, operands)):
            return result
        # No type holds both. A float tells them apart if one is negative, and else uint64 does.
        negative = less(signed[0], x.trace.literal(0))
        return where(negative, result, apply(operator, operands, UINT64, name))

    function.__name__ = name
    return function


add, multiply = _function("add", "add"), _function("mul", "multiply")
subtract, negative = _function("sub", "subtract"), _function("neg", "negative")
floor_divide = _function("floor_divide", "floor_divide")
remainder = _function("remainder", "remainder")
minimum, maximum = _function("min", "minimum"), _function("max", "maximum")
less, greater = _comparison("lt", "less"), _comparison("lt", "greater", swaps=True)
less_equal = _comparison("le", "less_equal")
greater_equal = _comparison("le", "greater_equal", swaps=True)
equal, not_equal = _comparison("eq", "equal"), _comparison("ne", "not_equal")
absolute, real, imag = (_function(name, name) for name in ("abs", "real", "imag"))
exp, sqrt, erf, tanh, rint = (
    _function(name, name, "inexact") for name in ("exp", "sqrt", "erf", "tanh", "rint")
)
logical_and, logical_or, logical_xor = (
    _function(name, f"logical_{name}", "logical") for name in ("and", "or", "xor")
)


def astype(x: Symbol, dtype: DType) -> Symbol:
    return x if dtype == x.dtype else x.holding(Typed(x.within(dtype), dtype), dtype)


def positive(x: Symbol) -> Symbol:
    return x


def divide(x: Symbol, y: Symbol) -> Symbol:
    types = x.trace.types
    return apply("divide", [x, y], types.of_quotient(types.common([x, y])), "divide")


def power(x: Symbol, y: Symbol) -> Symbol:
    dtype, exponent = x.trace.types.common([x, y]), x.trace.read(y)
    if exponent is not None and x.number is None and not np.iscomplexobj(exponent):
        if exponent in (1, 2, 3):
            base = astype(x, dtype)
            return base.holding(joined("mul", [base.expression] * int(exponent)))
        if exponent in (0.5, -0.5):
            return (sqrt if exponent == 0.5 else rsqrt)(astype(x, dtype))
        if exponent == -1 and dtype.kind not in "iu":
            return reciprocal(astype(x, dtype))
        if dtype.kind == "i" and exponent < 0:
            raise ValueError("integers have no negative powers; cast them to a float with astype")
    return apply("power", [x, y], dtype, "power")


def where(condition: Symbol, x: Symbol, y: Symbol) -> Symbol:
    """`x` where the condition is nonzero, and `y` elsewhere."""
    trace, dtype = x.trace, x.trace.types.common([x, y])
    operands = condition, x, y = broadcast(condition, x, y)
    branches = (_operand(each, dtype, False) for each in (x, y))
    value = Apply("select", (condition.within(BOOL), *branches))
    result = trace.kind(trace, value, max((each.shape for each in operands), key=len), dtype)
    if not any(each.sparse for each in operands):
        return result
    x_vanishes, y_vanishes = (each.sparse or trace.read(each) == 0 for each in (x, y))
    if not y_vanishes or not (x_vanishes or condition.sparse):
        return result
    sources = [condition if condition.sparse else x, y]
    return _present_with([each for each in sources if each.sparse], result)


def mask(condition: Symbol, x: Symbol) -> Symbol:
    """`x`, present exactly where the condition is nonzero."""
    condition, x = broadcast(condition, x)
    value, shape = masked(condition.within(BOOL), x.expression), condition.shape or x.shape
    return condition.holding(value, x.dtype, shape)


def square(x: Symbol) -> Symbol:
    return multiply(x, x)


def reciprocal(x: Symbol) -> Symbol:
    return divide(x.trace.literal(1), x)


def rsqrt(x: Symbol) -> Symbol:
    """`1 / sqrt(x)`."""
    return reciprocal(sqrt(x))


def logical_not(x: Symbol) -> Symbol:
    return equal(x, x.trace.literal(False))


def invert(x: Symbol) -> Symbol:
    if x.dtype == BOOL:
        return logical_not(x)
    ones = int(np.iinfo(x.dtype).max) if x.dtype.kind == "u" else -1
    return apply("xor", [x, x.trace.literal(ones)], x.dtype, "invert")


def isnan(x: Symbol) -> Symbol:
    return not_equal(x, x)


def isinf(x: Symbol) -> Symbol:
    return reduce(logical_or, (equal(size, x.trace.literal(math.inf)) for size in _sizes(x)))


def isfinite(x: Symbol) -> Symbol:
    return reduce(logical_and, (less(size, x.trace.literal(math.inf)) for size in _sizes(x)))


def _sizes(x: Symbol) -> list[Symbol]:
    """Of each part, since the size of a finite complex value can overflow."""
    return [absolute(part) for part in ([real(x), imag(x)] if x.dtype.kind == "c" else [x])]


def clip(x: Symbol, low: Symbol | None, high: Symbol | None) -> Symbol:
    """As in NumPy, a limit beyond the range of an integer type has no effect."""
    if x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        if low is not None and type(low.number) is int and x.trace.read(low) < limits.min:
            low = None
        if high is not None and type(high.number) is int and x.trace.read(high) > limits.max:
            high = None
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def round(x: Symbol, decimals: int) -> Symbol:
    is_whole = x.dtype.kind in "biu"
    if is_whole and decimals >= 0:
        return x
    scale = x.trace.literal(10.0 ** abs(decimals))
    there, back = (multiply, divide) if decimals >= 0 else (divide, multiply)
    return astype(back(rint(there(astype(x, _FLOAT64) if is_whole else x, scale)), scale), x.dtype)


def relu(x: Symbol) -> Symbol:
    """`maximum(x, 0)`."""
    return maximum(x, x.trace.literal(False if x.dtype == BOOL else 0))


def as_inexact(x: Symbol) -> Symbol:
    return astype(x, x.trace.types.inexact(x.dtype))


def _one_plus(x: Symbol) -> Symbol:
    return add(x.trace.literal(1), x)


def sigmoid(x: Symbol) -> Symbol:
    """`1 / (1 + exp(-x))`."""
    return reciprocal(_one_plus(exp(negative(as_inexact(x)))))


def silu(x: Symbol) -> Symbol:
    """`x * sigmoid(x)`."""
    x = as_inexact(x)
    return divide(x, _one_plus(exp(negative(x))))


def gelu(x: Symbol, approximate: str = "none") -> Symbol:
    x, literal = as_inexact(x), x.trace.literal
    if approximate == "none":
        step = erf(multiply(x, literal(math.sqrt(0.5))))
    elif approximate == "tanh":
        cubic = add(x, multiply(literal(0.044715), power(x, literal(3))))
        step = tanh(multiply(cubic, literal(math.sqrt(2 / math.pi))))
    else:
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return multiply(multiply(x, literal(0.5)), _one_plus(step))


_INEXACT = (
    "cbrt exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh asin acos atan asinh acosh atanh "
    "atan2 hypot"
)
_DEFINED: list[Any] = [
    *(add, subtract, multiply, divide, floor_divide, remainder, power, minimum, maximum),
    *(less, less_equal, greater, greater_equal, equal, not_equal, logical_not, invert),
    *(positive, negative, absolute, square, reciprocal, sqrt, rsqrt, exp, erf, tanh, rint),
    *(isnan, isinf, isfinite, relu, sigmoid, silu, real, imag),
    *(logical_and, logical_or, logical_xor),
    *(_function(name, name) for name in ("sign", "conj", "floor", "ceil", "trunc")),
    *(_function(name, name, "inexact") for name in _INEXACT.split()),
    *(_function(name, f"bitwise_{name}") for name in ("and", "or", "xor")),
]
# Those of one or two operands and no options, by their public names.
FUNCTIONS: dict[str, Function] = {function.__name__: function for function in _DEFINED}
