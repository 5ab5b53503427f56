"""A layer's product under whatever torch is doing: autocast, function transforms or nothing."""

import torch
from torch.nn import functional

from . import convolutions, primitives, programs
from .layouts import Layout
from .uses import Part, Product, Window, is_channels_last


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
    is_eager = not torch.compiler.is_dynamo_compiling()
    if is_eager and (out := layout.repeat(x, values, bias, transposed)) is not None:
        return out
    if _needs_torch(x):
        weight = dense(layout, values).flatten(1)
        return functional.linear(x, weight.T if transposed != layout.flipped else weight, bias)
    cast = _cast(x, values)
    if primitives.is_unobserved(x, values, bias) and not torch._C._is_any_autocast_enabled():
        return programs.linear(layout, x, values, bias, transposed, may_repeat=True)
    return primitives.linear(layout, cast, _trainable(layout, values), bias, transposed)


def conv2d(
    layout: Layout, x: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None, window: Window
) -> torch.Tensor:
    if x.ndim == 3:
        return conv2d(layout, x[None], values, bias, window)[0]
    if x.ndim != 4:
        raise RuntimeError(f"a convolution takes 3 or 4 axes, not an input of shape {x.shape}")
    if _needs_torch(x):
        return functional.conv2d(x, dense(layout, values), bias, **window._asdict())
    out = convolutions.conv2d(layout, _cast(x, values), _trainable(layout, values), bias, window)
    # As in torch, the result is laid out as the input is.
    return out.contiguous(memory_format=torch.channels_last) if is_channels_last(x) else out


def dense(layout: Layout, values: torch.Tensor) -> torch.Tensor:
    """A copy of the weight, through which gradients reach the values."""
    return layout.scatter(values, primitives.entries(layout.key, layout.entry_count))


def _needs_torch(x: torch.Tensor) -> bool:
    """Whether only torch's own operators will do, on a dense copy of the weight."""
    return (
        x.layout is not torch.strided
        or x.is_nested
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


def _cast(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The input in the result's type. Kernels read values of any type, so those need no copy."""
    if torch._C._is_any_autocast_enabled() and (device := x.device.type) in ("cpu", "cuda"):
        is_narrowed = x.is_floating_point() and torch.float64 not in (x.dtype, values.dtype)
        if is_narrowed and torch.is_autocast_enabled(device):
            return x.to(torch.get_autocast_dtype(device))
    if x.dtype != values.dtype:
        raise RuntimeError(
            f"the input has type {x.dtype}, but the weight has {values.dtype}; cast one with `.to`"
        )
    return x


def _trainable(layout: Layout, values: torch.Tensor) -> torch.Tensor:
    """Slots that hold no entry get no gradient, and so stay zero."""
    if layout.real is None or not primitives.wants_gradient(values):
        return values
    return values.where(layout.real.to(values.device), 0)
