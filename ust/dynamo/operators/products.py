"""Dense products, attention and injected layers."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ust.codegen.expression import SUM, Apply, Literal, Reduce, Typed
from ust.codegen.tracing import elementwise
from ust.formats.dtypes import BOOL, INT64, accumulator_type

from ...interop.torch_dense import as_numpy
from ..recorder import Recorder
from ..values import Form, Value, Weight, Window, digits, size
from .reductions import shifted, summed_axes
from .rules import TRACE, cast, mapped, require, rule
from .views import transpose

_BLAS_SIDE, _BLAS_VOLUME = 32, 2**24  # a dense product this large is left to torch's library
_MOST_SCORES = 2**24  # torch's attention never stores them


def _product(record: Recorder, a: Value, b: Value) -> Value:
    """`a @ b`, for batches of matrices, in the type that sums are kept in."""
    a, b = (record.stored(each) if each.pinned else each for each in (a, b))
    left, right = a.grouped([*a.axes, ()]), b.grouped([*b.axes[:-2], (), *b.axes[-2:]])
    terms = mapped(record, elementwise.multiply, [left, right], accumulator_type(a.dtype))
    total = record.reduced(terms, summed_axes(terms, [-2]), SUM)
    return total.grouped([*total.axes[:-2], total.axes[-1]])


@rule("mm.default bmm.default mv.default")
def _matmul(record: Recorder, like: Any, a: Value, b: Value, bias: Value | None = None) -> Value:
    b = b if len(b.axes) > 1 else b.grouped([*b.axes, ()])
    sides = *a.shape[-2:], b.shape[-1]
    require(min(sides) < _BLAS_SIDE or math.prod(sides) < _BLAS_VOLUME)
    total = record.reshaped(_product(record, a, b), like.shape)
    total = mapped(record, elementwise.add, [total, bias], total.dtype) if bias else total
    return cast(total, as_numpy(like.dtype))


@rule("addmm.default")
def _addmm(record: Recorder, like: Any, bias: Value, a: Value, b: Value) -> Value:
    return _matmul(record, like, a, b, bias)


@rule("_scaled_dot_product_flash_attention_for_cpu")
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
    require(not dropout and batch * heads * length * key.shape[2] <= _MOST_SCORES)

    def per_head(x: Value) -> Value:
        first, own, *rest = x.axes
        return x.grouped([first, (*own, *digits(heads // size(own))), *rest])

    query, key, value = map(per_head, map(record.stored, (query, key, value)))
    scores = _product(record, query, transpose(record, like, key, -2))
    scores = mapped(record, elementwise.multiply, [scores, width**-0.5 if scale is None else scale])
    if attn_mask:
        require(attn_mask.dtype != BOOL)
        scores = mapped(record, elementwise.add, [scores, record.shared(attn_mask)], scores.dtype)
    if is_causal:
        *_, rows, columns = scores.axes
        is_later = Typed(
            Apply("lt", (Form.of(rows).expression, Form.of(columns).expression)), INT64
        )
        hidden = Apply("select", (is_later, Literal(-math.inf), scores.expression))
        scores = replace(scores, expression=hidden)
    logits = shifted(record, scores, [3], float(np.finfo(scores.dtype).min))
    weights = mapped(record, elementwise.exp, [logits])
    parts = _product(record, weights, value), record.reduced(weights, [3], SUM)
    result = mapped(record, lambda x, total: x / elementwise.maximum(total, TRACE.lift(1)), parts)
    return [cast(result, query.dtype), None]


@rule("ust.linear")
def _sparse_linear(
    record: Recorder, like: Any, x: Value, values: Value, bias: Any, key: int, _: int, flips: bool
) -> Value:
    from ...torch.layouts import by_key

    layout, window = by_key(key), record.stored(values).expression
    # What does not fit is left to the operator, which has the words for it.
    require(len(layout.slots.parts) == 1 and values.shape == (layout.count,))
    storage, hints = layout.described(values.dtype, flips)
    require((like.shape[-1], x.shape[-1]) == storage.shape and min(storage.shape) > 1)
    require(bias is None or bias.shape == storage.shape[:1])
    require(isinstance(window, Window) and window.strides == (1,))
    assert isinstance(window, Window)

    x = record.by_feature(x)
    output, summed = digits(*storage.shape)
    x = x.along({x.axes[-1][0]: Form.of([summed])})
    weight = Weight(
        window.operand,
        (output, summed),
        storage=storage,
        hints=hints,
        identity=(key, flips),
        offset=window.offset,
    )
    dtype = accumulator_type(max(x.dtype, values.dtype, key=lambda each: each.itemsize))
    total = Reduce(Apply("mul", (weight, x.expression)), (summed,))
    result = Value(total, (*x.axes[:-1], (output,)), dtype)
    # Adding zero makes an empty row's sum an ordinary zero, which gives NaN against infinity.
    shift = 0 if bias is None else bias
    return cast(mapped(record, elementwise.add, [result, shift], dtype), x.dtype)
