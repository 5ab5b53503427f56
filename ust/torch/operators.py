"""A layer's product under whatever torch is doing: autograd, autocast, tracing or compiling.

The custom operators name a weight by its values and its layout's key. `linear` and `sampled` are
bilinear, and each gradient of either is one of the two, so they differentiate to any order.
"""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import functional

from ust.codegen.expression import Access, Apply, Reduce
from ust.formats.axes import Dimension
from ust.planner.formulas.formula import Formula

from ..products import as_dtype
from ..tensor import Tensor
from . import layouts, programs
from .layouts import Layout
from .uses import Part, Product, Window, is_channels_last

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def matrix_of(values: torch.Tensor, key: int) -> Tensor:
    """The matrix that an operator's arguments stand for, with a row for each output."""
    return layouts.by_key(key).matrix(values)


def multiply(layout: Layout, values: torch.Tensor, part: Part, product: Product) -> torch.Tensor:
    """A product that `part` of the weight has no obstacle to."""
    x, _, bias, across, window = product
    if window is not None:
        return conv2d(layout, x, values, bias, window)
    transposed = (across != part.transposed) != layout.flipped
    is_whole = part.stop - part.start == layout.shape[0]
    if is_whole and (bias is None or (bias.ndim == 1 and len(bias) > 1)):
        return linear(layout, x, values, bias, transposed)
    out = linear(layout, x, values, None, transposed)
    out = out if is_whole else out[..., part.start : part.stop]
    return out.contiguous() if bias is None else out + bias.to(out.dtype)


def linear(
    layout: Layout,
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    transposed: bool,
) -> torch.Tensor:
    """`x @ matrix.T + bias`, or `x @ matrix + bias` if `transposed`."""
    if _is_unobserved(x, values, bias):
        return programs.linear(layout, x, values, bias, transposed)
    if _needs_torch(x):
        weight = dense(layout, values).flatten(1)
        return functional.linear(x, weight.T if transposed != layout.flipped else weight, bias)
    outputs = layout.columns if transposed else layout.rows
    x, values = _cast(x, values), _trainable(layout, values)
    return _linear(x, values, bias, layout.key, outputs, transposed)


def conv2d(
    layout: Layout, x: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None, window: Window
) -> torch.Tensor:
    if x.ndim == 3:
        return conv2d(layout, x[None], values, bias, window)[0]
    if x.ndim != 4:
        raise RuntimeError(f"a convolution takes 3 or 4 axes, not an input of shape {x.shape}")
    if _is_unobserved(x, values, bias):
        out = programs.conv2d(layout, x, values, bias, window)
    elif _needs_torch(x) or _wants_gradient(x, values, bias):
        out = programs.by_patches(
            layout, x, window, lambda rows: linear(layout, rows, values, bias, False)
        )
    else:
        padded = functional.pad(_cast(x, values), window.margins(layout.shape[2:]))
        shape = [layout.rows, *window.places(layout.shape[2:], padded.shape[2:])]
        out = _conv2d(padded, values, bias, layout.key, shape, window.stride, window.dilation)
    # As in torch, the result is laid out as the input is.
    return out.contiguous(memory_format=torch.channels_last) if is_channels_last(x) else out


def dense(layout: Layout, values: torch.Tensor) -> torch.Tensor:
    """A copy of the weight, through which gradients reach the values."""
    return layout.scatter(values, _entries(layout.key, layout.entry_count))


def _is_unobserved(x: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether a kernel may work on the memory behind torch's back."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in _PLAIN
        and type(values) in _PLAIN
        and (bias is None or type(bias) in _PLAIN)
        and x.dtype is values.dtype
        and not (
            _wants_gradient(x, values, bias)
            or torch._C._is_any_autocast_enabled()
            or torch._C._len_torch_dispatch_stack()
            or torch._C._get_tracing_state()
            or x.is_meta
            or _needs_torch(x)
        )
    )


def _wants_gradient(x: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad or values.requires_grad or (bias is not None and bias.requires_grad)
    )


def _needs_torch(x: torch.Tensor) -> bool:
    """Whether only torch's own operators will do, on a dense copy of the weight."""
    return (
        x.layout is not torch.strided
        or x.is_nested
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


def _cast(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The input in the result's type. Kernels read values of any type, so those need no copy."""
    device = x.device.type
    autocasts = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    if autocasts and x.is_floating_point() and torch.float64 not in (x.dtype, values.dtype):
        return x.to(torch.get_autocast_dtype(device))
    if x.dtype != values.dtype:
        raise RuntimeError(
            f"the input has type {x.dtype}, but the weight has {values.dtype}; cast one with `.to`"
        )
    return x


def _trainable(layout: Layout, values: torch.Tensor) -> torch.Tensor:
    """Slots that hold no entry get no gradient, and so stay zero."""
    if layout.real is None or not values.requires_grad:
        return values
    return values.where(layout.real.to(values.device), 0)


@torch.library.custom_op("ust::linear", mutates_args=())
def _linear(
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    key: int,
    outputs: int,
    transposed: bool,
) -> torch.Tensor:
    return programs.linear(layouts.by_key(key), x, values, bias, transposed)


@torch.library.custom_op("ust::sampled", mutates_args=())
def _sampled(left: torch.Tensor, right: torch.Tensor, key: int, count: int) -> torch.Tensor:
    """`left.T @ right` at the slots of a layout."""
    from ..evaluation import evaluate

    token, row, column = map(Dimension, "tij")
    term = Apply("mul", (Access("left", (token, row)), Access("right", (token, column))))
    like = Access("slots", (row, column))
    formula = Formula(Reduce(term, (token,)), like.indices, as_dtype(left.dtype), like=like)
    operands = {"left": left.detach(), "right": right.detach()}
    slots = layouts.by_key(key).on(left.device)
    parts = (evaluate(formula, operands | {"slots": part})._current() for part in slots.parts)
    found = [view.library.adopt(view.storage.val).reshape(-1) for view in parts]
    return found[0] if len(found) == 1 else torch.cat(found)


@torch.library.custom_op("ust::conv2d", mutates_args=())
def _conv2d(
    padded: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    key: int,
    shape: list[int],
    stride: list[int],
    dilation: list[int],
) -> torch.Tensor:
    window = Window((stride[0], stride[1]), (0, 0), (dilation[0], dilation[1]))
    return programs.conv2d(layouts.by_key(key), padded, values, bias, window)


@torch.library.custom_op("ust::entries", mutates_args=())
def _entries(key: int, count: int) -> torch.Tensor:
    return layouts.by_key(key).entries().contiguous()


_linear.register_fake(lambda x, values, bias, key, outputs, _: x.new_empty(*x.shape[:-1], outputs))
_sampled.register_fake(lambda left, right, key, count: left.new_empty(count))
_conv2d.register_fake(lambda x, values, bias, key, shape, *_: x.new_empty(x.shape[0], *shape))
_entries.register_fake(lambda key, count: torch.empty(2, count, dtype=torch.int64, device="cpu"))


def _keep_linear(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, values, _, key, _, ctx.transposed = inputs
    ctx.layout, ctx.inputs = layouts.by_key(key), x.shape[-1]
    ctx.save_for_backward(x if values.requires_grad else None, values)


def _linear_gradients(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (x, values), key, wanted = ctx.saved_tensors, ctx.layout.key, ctx.needs_input_grad
    of_x = of_values = None
    if wanted[0]:
        of_x = _linear(grad, values, None, key, ctx.inputs, not ctx.transposed)
    if wanted[1]:
        left, right = (x, grad) if ctx.transposed else (grad, x)
        of_values = _sampled(_as_rows(left), _as_rows(right), key, ctx.layout.count)
    return of_x, of_values, _as_rows(grad).sum(0) if wanted[2] else None, None, None, None


def _keep_sampled(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.layout = layouts.by_key(inputs[2])
    ctx.save_for_backward(*inputs[:2])


def _sampled_gradients(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (left, right), layout = ctx.saved_tensors, ctx.layout
    of_left = _linear(right, grad, None, layout.key, layout.rows, False)
    return of_left, _linear(left, grad, None, layout.key, layout.columns, True), None, None


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


_linear.register_autograd(_linear_gradients, setup_context=_keep_linear)
_sampled.register_autograd(_sampled_gradients, setup_context=_keep_sampled)
