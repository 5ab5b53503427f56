"""Elementwise functions and reductions, for tensors, other libraries' arrays and traced values."""

import operator
from collections.abc import Callable
from typing import Any

from ust.codegen.tracing import elementwise, reductions
from ust.codegen.tracing.functions import mapped
from ust.codegen.tracing.reductions import Axes

from .calls import Call, run
from .products import as_dtype
from .tracing import as_axes

__all__ = [
    "abs", "acos", "acosh", "add", "all", "any", "asin", "asinh", "atan", "atan2", "atanh",
    "bitwise_and", "bitwise_or", "bitwise_xor", "cbrt", "ceil", "clip", "conj", "cos", "cosh",
    "divide", "equal", "erf", "exp", "exp2", "expm1", "floor", "floor_divide", "gelu", "greater",
    "greater_equal", "hypot", "imag", "invert", "isfinite", "isinf", "isnan", "less", "less_equal",
    "log", "log1p", "log2", "log10", "logical_and", "logical_not", "logical_or", "logical_xor",
    "max", "maximum", "mean", "min", "minimum", "multiply", "negative", "not_equal", "positive",
    "power", "real", "reciprocal", "relu", "remainder", "rint", "round", "rsqrt", "sigmoid", "sign",
    "silu", "sin", "sinh", "softmax", "sqrt", "square", "subtract", "sum", "tan", "tanh", "trunc",
    "where",
]  # fmt: skip


def _published(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    meaning = elementwise.FUNCTIONS[name].__doc__ or f"`{name}`, as in NumPy and SciPy."
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning} Elementwise, and sparse if absent entries give zero."
    return function


def _unary(name: str) -> Callable[..., Any]:
    def function(x: Any, /, out: Any = None, *, format: Any = None) -> Any:
        return run(Call(elementwise.FUNCTIONS[name], (x,), (), out, format))

    return _published(name, function)


def _binary(name: str) -> Callable[..., Any]:
    def function(a: Any, b: Any, out: Any = None, *, format: Any = None) -> Any:
        return run(Call(elementwise.FUNCTIONS[name], (a, b), (), out, format))

    return _published(name, function)


add, subtract, multiply, divide = map(_binary, ["add", "subtract", "multiply", "divide"])
floor_divide, remainder, power = map(_binary, ["floor_divide", "remainder", "power"])
minimum, maximum, atan2, hypot = map(_binary, ["minimum", "maximum", "atan2", "hypot"])
equal, less, less_equal = map(_binary, ["equal", "less", "less_equal"])
not_equal, greater, greater_equal = map(_binary, ["not_equal", "greater", "greater_equal"])
logical_and, logical_or, logical_xor = map(_binary, ["logical_and", "logical_or", "logical_xor"])
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ["bitwise_and", "bitwise_or", "bitwise_xor"])

positive, negative, abs, sign = map(_unary, ["positive", "negative", "abs", "sign"])
conj, real, imag = map(_unary, ["conj", "real", "imag"])
logical_not, invert = map(_unary, ["logical_not", "invert"])
floor, ceil, trunc, rint = map(_unary, ["floor", "ceil", "trunc", "rint"])
square, reciprocal = map(_unary, ["square", "reciprocal"])
sqrt, rsqrt, cbrt = map(_unary, ["sqrt", "rsqrt", "cbrt"])
exp, exp2, expm1, erf = map(_unary, ["exp", "exp2", "expm1", "erf"])
log, log2, log10, log1p = map(_unary, ["log", "log2", "log10", "log1p"])
sin, cos, tan, asin, acos, atan = map(_unary, ["sin", "cos", "tan", "asin", "acos", "atan"])
sinh, cosh, tanh = map(_unary, ["sinh", "cosh", "tanh"])
asinh, acosh, atanh = map(_unary, ["asinh", "acosh", "atanh"])
isnan, isinf, isfinite = map(_unary, ["isnan", "isinf", "isfinite"])
relu, sigmoid, silu = map(_unary, ["relu", "sigmoid", "silu"])


def gelu(x: Any, /, out: Any = None, *, approximate: str = "none", format: Any = None) -> Any:
    """`x` times the normal distribution function of `x`, or torch's "tanh" approximation."""
    return run(Call(elementwise.gelu, (x,), (approximate,), out, format))


def clip(x: Any, min: Any = None, max: Any = None, out: Any = None, *, format: Any = None) -> Any:
    """`x`, kept between two limits. Either may be None."""
    return run(Call(elementwise.clip, (x, min, max), (), out, format, optional=2))


def round(x: Any, decimals: int = 0, out: Any = None, *, format: Any = None) -> Any:
    """As in NumPy: a half goes to the even neighbour."""
    return run(Call(elementwise.round, (x,), (operator.index(decimals),), out, format))


def of_entries(
    x: Any, function: Callable[[Any], Any], out: Any = None, *, format: Any = None
) -> Any:
    return run(Call(mapped, (x,), (function,), out, format, retraces=True))


def where(condition: Any, x: Any, y: Any, out: Any = None, *, format: Any = None) -> Any:
    """`x` where the condition is nonzero, and `y` elsewhere."""
    return run(Call(elementwise.where, (condition, x, y), (), out, format))


def sum(
    x: Any, axis: Axes = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Any:
    """As in NumPy. A matrix's sums are dense; the result is sparse if two sparse axes remain."""
    return run(Call(reductions.sum, (x,), (as_axes(axis), _dtype(dtype), keepdims), out))


def mean(
    x: Any, axis: Axes = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Any:
    """As in NumPy: absent entries count as zeros."""
    return run(Call(reductions.mean, (x,), (as_axes(axis), _dtype(dtype), keepdims), out))


def max(x: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Any:
    """As in NumPy: absent entries count as zeros."""
    return run(Call(reductions.max, (x,), (as_axes(axis), keepdims), out))


def min(x: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Any:
    """As in NumPy: absent entries count as zeros."""
    return run(Call(reductions.min, (x,), (as_axes(axis), keepdims), out))


def any(x: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Any:
    """As in NumPy."""
    return run(Call(reductions.any, (x,), (as_axes(axis), keepdims), out))


def all(x: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Any:
    """As in NumPy: an absent entry is false."""
    return run(Call(reductions.all, (x,), (as_axes(axis), keepdims), out))


def softmax(x: Any, axis: Axes = -1, mask: Any = None, *, format: Any = None) -> Any:
    """Only positions where `mask` is nonzero take part, and a row without any is zero.

    The result has the pattern of a sparse mask. Without one, absent entries count as zeros.
    """
    return run(Call(reductions.softmax, (x, mask), (as_axes(axis),), None, format, optional=1))


def _dtype(dtype: Any) -> Any:
    return None if dtype is None else as_dtype(dtype)
