"""ATen's operators on values. A rule raises NotImplementedError for a case that torch should keep.

A rule takes the recorder, torch's description of the result, and the operator's arguments.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ust.codegen.expression import MAX, MIN, SUM, Apply, Literal, Reduce, Reducer, Typed
from ust.codegen.tracing import elementwise
from ust.codegen.tracing.elementwise import FUNCTIONS
from ust.codegen.tracing.symbols import Symbol, Trace
from ust.formats.dtypes import BOOL, INT64, DType, accumulator_type, is_half
from ust.planner import memory
from ust.planner.problem import NO_HINTS

from .. import tracing
from ..interop.torch_dense import as_numpy, library
from .recorder import Recorder
from .values import Form, Value, Weight, Window, digits, size

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}  # by name, with or without the overload's
VIEWS: dict[str, Rule] = {}

_LONGEST_SUM = 2**16  # torch's cascade is more accurate on longer ones
_BLAS_SIDE, _BLAS_VOLUME = 32, 2**24  # a dense product this large is left to torch's library
_MOST_SCORES = 2**24  # torch's attention never stores them
_TRACE = Trace(library(None).promote, tracing.describe, tracing.Traced)


class Pieces(NamedTuple):
    """A concatenation, which is written wherever its result is wanted."""

    values: list[Value]
    axis: int


def _rule(names: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


# Views


@_rule("view.default _unsafe_view squeeze unsqueeze alias detach", VIEWS)
def _reshape(record: Recorder, like: Any, x: Value, *_: Any) -> Value:
    return x if x.shape == like.shape else record.reshaped(x, like.shape)


@_rule("expand", VIEWS)
def _expand(record: Recorder, like: Any, x: Value, *_: Any, implicit: bool = False) -> Value:
    return x.expanded(like.shape)


@_rule("permute", VIEWS)
def _permute(record: Recorder, like: Any, x: Value, order: Sequence[int]) -> Value:
    return x.grouped([x.axes[axis] for axis in order])


@_rule("t transpose.int", VIEWS)
def _transpose(record: Recorder, like: Any, x: Value, first: int = 0, second: int = -1) -> Value:
    if axes := list(x.axes):
        axes[first], axes[second] = axes[second], axes[first]
    return x.grouped(axes)


@_rule("slice.Tensor", VIEWS)
def _slice(
    record: Recorder, like: Any, x: Value, axis: int = 0, start: Any = 0, _: Any = 0, step: int = 1
) -> Value:
    first = slice(start, None).indices(x.shape[axis])[0]
    return record.sliced(x, axis, first, like.shape[axis], step)


@_rule("select.int", VIEWS)
def _select(record: Recorder, like: Any, x: Value, axis: int, index: int) -> Value:
    return record.reshaped(record.sliced(x, axis, index % x.shape[axis], 1), like.shape)


@_rule("split.Tensor split_with_sizes", VIEWS)
def _split(record: Recorder, like: Any, x: Value, _: Any, axis: int = 0) -> list[Value]:
    counts, x = [each.shape[axis] for each in like], record.shared(x)
    return [record.sliced(x, axis, sum(counts[:n]), count) for n, count in enumerate(counts)]


@_rule("getitem")
def _item(record: Recorder, like: Any, results: Sequence[Value | None], n: int) -> Value | None:
    return results[n]


@_rule("cat")
def _cat(record: Recorder, like: Any, parts: Sequence[Value | None], axis: int = 0) -> Any:
    """An empty tensor comes as None."""
    values = [_cast(each, as_numpy(like.dtype)) for each in parts if each]
    return Pieces(values, axis) if values[1:] else values[0]


# Elementwise


def _mapped(
    record: Recorder,
    function: Callable[..., Any],
    operands: Sequence[Any],
    dtype: DType | None = None,
) -> Value:
    """A function of symbols, of values and numbers that are first cast to `dtype`, if given."""
    values = record.aligned([each for each in operands if isinstance(each, Value)])
    waiting = iter(values)

    def symbol(operand: Any) -> Symbol:
        if not isinstance(operand, Value):
            _require(isinstance(operand, int | float))
            return _TRACE.literal(operand)
        own = _TRACE.kind(_TRACE, next(waiting).expression, (), operand.dtype)
        return own if dtype is None else elementwise.astype(own, dtype)

    result = function(*map(symbol, operands))
    return Value(result.expression, values[0].axes if values else (), result.dtype)


def _cast(x: Value, dtype: DType) -> Value:
    """A half is rounded after each operator, as torch rounds it."""
    is_settled = isinstance(x.expression, Window | Typed) and x.expression.dtype == x.dtype
    if x.dtype == dtype and (is_settled or not is_half(dtype)):
        return x
    own = x.expression if is_settled else Typed(x.expression, x.dtype)
    return Value(own if x.dtype == dtype else Typed(own, dtype), x.axes, dtype)


def _pointwise(
    function: Callable[..., Any], record: Recorder, like: Any, *operands: Any, **options: Any
) -> Value:
    dtype = as_numpy(like.dtype)
    return _cast(_mapped(record, partial(function, **options), operands, dtype), dtype)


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
        _require(all(isinstance(x, Value) or limits.min <= x <= limits.max for x in operands))
    return _mapped(record, FUNCTIONS[name], operands, dtype)


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * _TRACE.literal(factor)


def _power(x: Any, y: Any) -> Any:
    _require(accumulator_type(_TRACE.types.common([x, y])).kind == "f")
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
    "hardtanh": lambda x, low=-1, high=1: elementwise.clip(x, *map(_TRACE.lift, (low, high))),
    "leaky_relu": lambda x, slope=None: elementwise.where(
        x > 0, x, x * (_TRACE.literal(0.01) if slope is None else slope)
    ),
    "threshold_backward": lambda grad, x, least: elementwise.where(
        x <= least, _TRACE.literal(0), grad
    ),
}
_COMPARISONS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_COMPARISONS |= {"eq": "equal", "ne": "not_equal"}
RULES |= {name: partial(_pointwise, function) for name, function in _POINTWISE.items()}
RULES |= {name: partial(_compare, ours) for name, ours in _COMPARISONS.items()}


@_rule("clamp")
def _clamp(record: Recorder, like: Any, x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else _pointwise(elementwise.maximum, record, like, x, low)
    return x if high is None else _pointwise(elementwise.minimum, record, like, x, high)


@_rule("where.self")
def _where(record: Recorder, like: Any, condition: Value, x: Any, y: Any) -> Value:
    dtype = as_numpy(like.dtype)
    x, y = (_cast(e, dtype) if isinstance(e, Value) else _filled(e, dtype) for e in (x, y))
    return _mapped(record, elementwise.where, [condition, x, y])


@_rule("masked_fill")
def _masked_fill(record: Recorder, like: Any, x: Value, mask: Value, fill: Any) -> Value:
    return _where(record, like, mask, fill, x)


@_rule("clone _to_copy")
def _copy(record: Recorder, like: Any, x: Value, **placement: Any) -> Value:
    return _cast(x, as_numpy(like.dtype))


def _filled(number: Any, dtype: DType, shape: Sequence[int] = ()) -> Value:
    _require(isinstance(number, int | float))
    if dtype.kind in "iu":
        _require(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number))
    return Value(Typed(Literal(number), dtype), (), dtype).expanded(shape)


def _full(number: Any, record: Recorder, like: Any, *arguments: Any, **placement: Any) -> Value:
    return _filled(arguments[-1] if number is None else number, as_numpy(like.dtype), like.shape)


RULES |= dict.fromkeys(["full", "full_like", "scalar_tensor"], partial(_full, None))
RULES |= dict.fromkeys(["zeros", "zeros_like", "new_zeros"], partial(_full, 0))
RULES |= dict.fromkeys(["ones", "ones_like", "new_ones"], partial(_full, 1))


@_rule("arange")
def _arange(record: Recorder, like: Any, *bounds: Any, **placement: Any) -> Value:
    _require(all(type(each) is int for each in bounds))
    numbers, axis = range(*bounds), digits(like.shape[0])
    positions = Value(Form.of(axis, numbers.step, numbers.start).expression, (axis,), INT64)
    return _cast(positions, as_numpy(like.dtype))


# Reductions


def _wide(record: Recorder, x: Value) -> Value:
    """For several uses inside one operator, which does not round halves between its steps."""
    return _cast(record.shared(x), accumulator_type(x.dtype))


def _axes(x: Value, axes: Sequence[int] | None) -> list[int]:
    found = [axis % len(x.axes) for axis in axes] if axes and x.axes else [*range(len(x.axes))]
    _require(math.prod(x.shape[axis] for axis in found) <= _LONGEST_SUM)
    return found


def _mean(record: Recorder, x: Value, axes: Sequence[int]) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)
    return _mapped(record, elementwise.divide, [record.reduced(x, axes, SUM), count])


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
    x, axes = _cast(_cast(x, own), accumulator_type(own)), _axes(x, axes)
    total = record.reduced(x, axes, reducer) if reducer else _mean(record, x, axes)
    return record.reshaped(_cast(total, own), like.shape)


_REDUCERS = {"sum": SUM, "amax": MAX, "amin": MIN, "mean": None}
RULES |= {name: partial(_reduction, reducer) for name, reducer in _REDUCERS.items()}


@_rule("native_layer_norm")
def _layer_norm(
    record: Recorder, like: Any, x: Value, shape: Sequence[int], scale: Any, shift: Any, eps: float
) -> list[Value]:
    x, axes = _wide(record, x), _axes(x, range(-len(shape), 0))
    mean = _mean(record, x, axes)
    centred = _mapped(record, elementwise.subtract, [x, mean])
    variance = _mean(record, _mapped(record, elementwise.square, [centred]), axes)
    inverse = _mapped(record, lambda v, eps: elementwise.rsqrt(v + eps), [variance, eps])
    result = _mapped(record, elementwise.multiply, [centred, inverse])
    for function, operand in ((elementwise.multiply, scale), (elementwise.add, shift)):
        result = _mapped(record, function, [result, operand], x.dtype) if operand else result
    return [_cast(e, as_numpy(own.dtype)) for e, own in zip([result, mean, inverse], like)]


def _shifted(record: Recorder, x: Value, axes: Sequence[int], least: float | None = None) -> Value:
    """Less its greatest element, or less `least` if that is greater."""
    peak = record.reduced(x, axes, MAX)
    peak = peak if least is None else _mapped(record, elementwise.maximum, [peak, least])
    return _mapped(record, elementwise.subtract, [x, peak])


def _softmax(is_log: bool, record: Recorder, like: Any, x: Value, axis: int, _: bool) -> Value:
    # Logits that hold a product stay in the region, so that the search sees all of an attention.
    x = _cast(record.stored(x) if x.pinned else x, accumulator_type(x.dtype))
    logits = _shifted(record, x, axes := _axes(x, [axis]))
    weights = _mapped(record, elementwise.exp, [logits])
    total = record.reduced(weights, axes, SUM)
    if is_log:
        result = _mapped(record, lambda x, z: x - FUNCTIONS["log"](z), [logits, total])
    else:
        result = _mapped(record, elementwise.divide, [weights, total])
    return _cast(result, as_numpy(like.dtype))


RULES |= {"_softmax": partial(_softmax, False), "_log_softmax": partial(_softmax, True)}


# Products


def _product(record: Recorder, a: Value, b: Value) -> Value:
    """`a @ b`, for batches of matrices, in the type that sums are kept in."""
    a, b = (record.stored(each) if each.pinned else each for each in (a, b))
    left, right = a.grouped([*a.axes, ()]), b.grouped([*b.axes[:-2], (), *b.axes[-2:]])
    terms = _mapped(record, elementwise.multiply, [left, right], accumulator_type(a.dtype))
    total = record.reduced(terms, _axes(terms, [-2]), SUM)
    return total.grouped([*total.axes[:-2], total.axes[-1]])


@_rule("mm.default bmm.default mv.default")
def _matmul(record: Recorder, like: Any, a: Value, b: Value, bias: Value | None = None) -> Value:
    b = b if len(b.axes) > 1 else b.grouped([*b.axes, ()])
    sides = *a.shape[-2:], b.shape[-1]
    _require(min(sides) < _BLAS_SIDE or math.prod(sides) < _BLAS_VOLUME)
    total = record.reshaped(_product(record, a, b), like.shape)
    total = _mapped(record, elementwise.add, [total, bias], total.dtype) if bias else total
    return _cast(total, as_numpy(like.dtype))


@_rule("addmm.default")
def _addmm(record: Recorder, like: Any, bias: Value, a: Value, b: Value) -> Value:
    return _matmul(record, like, a, b, bias)


@_rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    record: Recorder,
    like: Any,
    query: Value,
    key: Value,
    value: Value,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value | None]:
    """A row that is wholly masked gives zeros. The second result is for torch's own gradient."""
    batch, heads, length, width = query.shape
    _require(not dropout and batch * heads * length * key.shape[2] <= _MOST_SCORES)

    def per_head(x: Value) -> Value:
        first, own, *rest = x.axes
        return x.grouped([first, (*own, *digits(heads // size(own))), *rest])

    query, key, value = map(per_head, map(record.stored, (query, key, value)))
    scores = _product(record, query, _transpose(record, like, key, -2))
    scores = _mapped(
        record, elementwise.multiply, [scores, width**-0.5 if scale is None else scale]
    )
    if attn_mask:
        _require(attn_mask.dtype != BOOL)
        scores = _mapped(record, elementwise.add, [scores, record.shared(attn_mask)], scores.dtype)
    if is_causal:
        *_, rows, columns = scores.axes
        is_later = Typed(
            Apply("lt", (Form.of(rows).expression, Form.of(columns).expression)), INT64
        )
        hidden = Apply("select", (is_later, Literal(-math.inf), scores.expression))
        scores = replace(scores, expression=hidden)
    logits = _shifted(record, scores, [3], float(np.finfo(scores.dtype).min))
    weights = _mapped(record, elementwise.exp, [logits])
    parts = _product(record, weights, value), record.reduced(weights, [3], SUM)
    result = _mapped(record, lambda x, total: x / elementwise.maximum(total, _TRACE.lift(1)), parts)
    return [_cast(result, query.dtype), None]


@_rule("ust.linear")
def _sparse_linear(
    record: Recorder, like: Any, x: Value, values: Value, bias: Any, key: int, _: int, flips: bool
) -> Value:
    from ..torch.layouts import by_key

    layout, window = by_key(key), record.stored(values).expression
    slots = layout.slots.parts[0]._current().storage
    val = memory.layout(slots.val.shape, values.dtype, range(slots.val.ndim))
    storage = replace(slots, val=val).transposed((1, 0) if flips else (0, 1))
    # What does not fit is left to the operator, which has the words for it.
    _require(len(layout.slots.parts) == 1 and values.shape == (layout.count,))
    _require((like.shape[-1], x.shape[-1]) == storage.shape and min(storage.shape) > 1)
    _require(bias is None or bias.shape == storage.shape[:1])
    _require(isinstance(window, Window) and window.strides == (1,))
    assert isinstance(window, Window)

    x = record.by_feature(x)
    output, summed = digits(*storage.shape)
    x = x.along({x.axes[-1][0]: Form.of([summed])})
    weight = Weight(
        window.operand,
        (output, summed),
        storage=storage,
        hints=NO_HINTS if flips else layout.hints,
        identity=(key, flips),
        offset=window.offset,
    )
    dtype = accumulator_type(max(x.dtype, values.dtype, key=lambda each: each.itemsize))
    total = Reduce(Apply("mul", (weight, x.expression)), (summed,))
    result = Value(total, (*x.axes[:-1], (output,)), dtype)
    # Adding zero makes an empty row's sum an ordinary zero, which gives NaN against infinity.
    shift = 0 if bias is None else bias
    return _cast(_mapped(record, elementwise.add, [result, shift], dtype), x.dtype)
