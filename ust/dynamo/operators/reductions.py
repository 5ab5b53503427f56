"""Sums, extremes, norms and softmax."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ust.codegen.expression import MAX, MIN, SUM, Reducer
from ust.codegen.tracing import elementwise
from ust.codegen.tracing.elementwise import FUNCTIONS
from ust.formats.dtypes import accumulator_type

from ...interop.torch_dense import as_numpy
from ..recorder import Recorder
from ..values import Value
from .rules import RULES, cast, mapped, require, rule

_LONGEST_SUM = 2**16  # torch's cascade is more accurate on longer ones


def _wide(record: Recorder, x: Value) -> Value:
    """For several uses inside one operator, which does not round halves between its steps."""
    return cast(record.shared(x), accumulator_type(x.dtype))


def summed_axes(x: Value, axes: Sequence[int] | None) -> list[int]:
    found = [axis % len(x.axes) for axis in axes] if axes and x.axes else [*range(len(x.axes))]
    require(math.prod(x.shape[axis] for axis in found) <= _LONGEST_SUM)
    return found


def _mean(record: Recorder, x: Value, axes: Sequence[int]) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)
    return mapped(record, elementwise.divide, [record.reduced(x, axes, SUM), count])


def _reduction(
    reducer: Reducer | None,
    record: Recorder,
    like: Any,
    x: Value,
    axes: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Value:
    """With no reducer, the mean."""
    own = as_numpy(like.dtype)
    x, axes = cast(cast(x, own), accumulator_type(own)), summed_axes(x, axes)
    total = record.reduced(x, axes, reducer) if reducer else _mean(record, x, axes)
    return record.reshaped(cast(total, own), like.shape)


_REDUCERS = {"sum": SUM, "amax": MAX, "amin": MIN, "mean": None}
RULES |= {name: partial(_reduction, reducer) for name, reducer in _REDUCERS.items()}


@rule("native_layer_norm")
def _layer_norm(
    record: Recorder, like: Any, x: Value, shape: Sequence[int], scale: Any, shift: Any, eps: float
) -> list[Value]:
    x, axes = _wide(record, x), summed_axes(x, range(-len(shape), 0))
    mean = _mean(record, x, axes)
    centred = mapped(record, elementwise.subtract, [x, mean])
    variance = _mean(record, mapped(record, elementwise.square, [centred]), axes)
    inverse = mapped(record, lambda v, eps: elementwise.rsqrt(v + eps), [variance, eps])
    result = mapped(record, elementwise.multiply, [centred, inverse])
    for function, operand in ((elementwise.multiply, scale), (elementwise.add, shift)):
        result = mapped(record, function, [result, operand], x.dtype) if operand else result
    return [cast(e, as_numpy(own.dtype)) for e, own in zip([result, mean, inverse], like)]


def shifted(record: Recorder, x: Value, axes: Sequence[int], least: float | None = None) -> Value:
    """Less its greatest element, or less `least` if that is greater."""
    peak = record.reduced(x, axes, MAX)
    peak = peak if least is None else mapped(record, elementwise.maximum, [peak, least])
    return mapped(record, elementwise.subtract, [x, peak])


def _softmax(is_log: bool, record: Recorder, like: Any, x: Value, axis: int, _: bool) -> Value:
    # Logits that hold a product stay in the region, so that the search sees all of an attention.
    x = cast(record.stored(x) if x.pinned else x, accumulator_type(x.dtype))
    logits = shifted(record, x, axes := summed_axes(x, [axis]))
    weights = mapped(record, elementwise.exp, [logits])
    total = record.reduced(weights, axes, SUM)
    if is_log:
        result = mapped(record, lambda x, z: x - FUNCTIONS["log"](z), [logits, total])
    else:
        result = mapped(record, elementwise.divide, [weights, total])
    return cast(result, as_numpy(like.dtype))


RULES |= {"_softmax": partial(_softmax, False), "_log_softmax": partial(_softmax, True)}
