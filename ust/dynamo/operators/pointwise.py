"""Operators that compute each element by itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ust.codegen.expression import Literal, Typed
from ust.codegen.tracing import elementwise
from ust.codegen.tracing.elementwise import FUNCTIONS
from ust.formats.dtypes import INT64, DType, accumulator_type

from ...interop.torch_dense import as_numpy
from ..recorder import Recorder
from ..values import Form, Value, digits
from .rules import RULES, TRACE, cast, mapped, require, rule


def _pointwise(
    function: Callable[..., Any], record: Recorder, like: Any, *operands: Any, **options: Any
) -> Value:
    dtype = as_numpy(like.dtype)
    return cast(mapped(record, partial(function, **options), operands, dtype), dtype)


def _compare(name: str, record: Recorder, like: Any, *operands: Any) -> Value:
    examples = (
        torch.empty([1] * bool(x.axes), dtype=getattr(torch, x.dtype.name), device="meta")
        if isinstance(x, Value)
        else x
        for x in operands
    )
    dtype = as_numpy(torch.result_type(*examples))
    if dtype.kind in "iu":  # torch wraps a number that does not fit
        limits = np.iinfo(dtype)
        require(all(isinstance(x, Value) or limits.min <= x <= limits.max for x in operands))
    return mapped(record, FUNCTIONS[name], operands, dtype)


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * TRACE.literal(factor)


def _power(x: Any, y: Any) -> Any:
    require(accumulator_type(TRACE.types.common([x, y])).kind == "f")
    return elementwise.power(x, y)


_SAME_NAME = """sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh exp exp2 expm1 log log2
    log10 log1p erf sqrt rsqrt reciprocal sigmoid silu relu abs floor ceil trunc minimum maximum
    atan2 logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor"""
_POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: FUNCTIONS[name] for name in _SAME_NAME.split()},
    "neg": elementwise.negative,
    "mul": elementwise.multiply,
    "div.Tensor": elementwise.divide,
    "div.Scalar": elementwise.divide,
    "bitwise_not": elementwise.invert,
    "gelu": elementwise.gelu,
    "pow": _power,
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "clamp_min": elementwise.maximum,
    "clamp_max": elementwise.minimum,
    "hardtanh": lambda x, low=-1, high=1: elementwise.clip(x, *map(TRACE.lift, (low, high))),
    "leaky_relu": lambda x, slope=None: elementwise.where(
        x > 0, x, x * (TRACE.literal(0.01) if slope is None else slope)
    ),
    "threshold_backward": lambda grad, x, least: elementwise.where(
        x <= least, TRACE.literal(0), grad
    ),
}
_COMPARISONS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_COMPARISONS |= {"eq": "equal", "ne": "not_equal"}
RULES |= {name: partial(_pointwise, function) for name, function in _POINTWISE.items()}
RULES |= {name: partial(_compare, ours) for name, ours in _COMPARISONS.items()}


@rule("clamp")
def _clamp(record: Recorder, like: Any, x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else _pointwise(elementwise.maximum, record, like, x, low)
    return x if high is None else _pointwise(elementwise.minimum, record, like, x, high)


@rule("where.self")
def _where(record: Recorder, like: Any, condition: Value, x: Any, y: Any) -> Value:
    dtype = as_numpy(like.dtype)
    x, y = (cast(e, dtype) if isinstance(e, Value) else _filled(e, dtype) for e in (x, y))
    return mapped(record, elementwise.where, [condition, x, y])


@rule("masked_fill")
def _masked_fill(record: Recorder, like: Any, x: Value, mask: Value, fill: Any) -> Value:
    return _where(record, like, mask, fill, x)


@rule("clone _to_copy")
def _copy(record: Recorder, like: Any, x: Value, **placement: Any) -> Value:
    return cast(x, as_numpy(like.dtype))


def _filled(number: Any, dtype: DType, shape: Sequence[int] = ()) -> Value:
    require(isinstance(number, int | float))
    if dtype.kind in "iu":
        require(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number))
    return Value(Typed(Literal(number), dtype), (), dtype).expanded(shape)


def _full(number: Any, record: Recorder, like: Any, *arguments: Any, **placement: Any) -> Value:
    return _filled(arguments[-1] if number is None else number, as_numpy(like.dtype), like.shape)


RULES |= dict.fromkeys(["full", "full_like", "scalar_tensor"], partial(_full, None))
RULES |= dict.fromkeys(["zeros", "zeros_like", "new_zeros"], partial(_full, 0))
RULES |= dict.fromkeys(["ones", "ones_like", "new_ones"], partial(_full, 1))


@rule("arange")
def _arange(record: Recorder, like: Any, *bounds: Any, **placement: Any) -> Value:
    require(all(type(each) is int for each in bounds))
    numbers, axis = range(*bounds), digits(like.shape[0])
    positions = Value(Form.of(axis, numbers.step, numbers.start).expression, (axis,), INT64)
    return cast(positions, as_numpy(like.dtype))
