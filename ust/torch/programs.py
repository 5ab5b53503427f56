"""A layer's product, with no gradient: on a CPU, one look-up, one allocation and one native call.

Programs take the address of the values in each call, so they read the parameter's own memory.
"""

import math
from collections.abc import Callable, Hashable
from functools import cache
from typing import TypeAlias

import torch
from torch.nn import functional

from ust.codegen.expression import Access, Apply, Reduce
from ust.planner.formulas.formula import Formula
from ust.planner.pipelines import layers
from ust.planner.pipelines.convolutions import Geometry, over_patches
from ust.planner.pipelines.layers import INPUT, OUTPUT, TOKEN

from ..evaluation import evaluate
from ..interop.threads import TorchThreads
from ..products import as_dtype
from .layouts import Layout
from .repetition import repeater
from .uses import Window

Bound: TypeAlias = tuple[tuple[int, ...], layers.Run]  # with the shape of its result

_MOST_PROGRAMS = 256


def linear(
    layout: Layout,
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    transposed: bool,
    may_repeat: bool = False,
) -> torch.Tensor:
    """`x @ matrix.T + bias`, or `x @ matrix + bias` if `transposed`, in the type of `x`.

    If it `may_repeat`, it leaves `layout.repeat` ready for the next call that is like this one.
    """
    by_feature = _is_by_feature(x)
    key = x.shape, x.dtype, by_feature, values.shape, values.dtype, transposed, _described(bias)
    bound = layout.programs.get(key)
    if bound is None or not (x.is_cpu and values.is_cpu):
        rows, columns = layout.slots.shape[::-1] if transposed else layout.slots.shape
        _check(layout, x.shape[-1:], x, values, bias, rows, columns)
        shape = *x.shape[:-1], rows
        if not x.is_cpu or len(layout.slots.parts) > 1 or not x.numel():
            return _by_matmul(layout, x, values, bias, transposed).view(shape)
        with TorchThreads():
            planned = _over_tokens(layout, x, values, bias, transposed, by_feature)
            bound = _remember(layout, key, (shape, planned.bind(x.numel() // columns)))
    if not (by_feature or x.is_contiguous()):
        x, may_repeat = x.contiguous(), False
    values, out = values.contiguous(), x.new_empty(bound[0])
    address = 0 if bias is None else (bias := bias.contiguous()).data_ptr()
    bound[1](values.data_ptr(), x.data_ptr(), address, out.data_ptr())
    if may_repeat:
        layout.repeat = repeater(bound[1], out, x, values, bias, transposed)
    return out


def _is_by_feature(x: torch.Tensor) -> bool:
    """Whether the tokens of a feature lie side by side, as kernels would have packed them."""
    return not x.is_contiguous() and x.movedim(-1, 0).is_contiguous()


def sampled(layout: Layout, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left.T @ right` at the slots of a layout."""
    formula, operands = _sampling(left.dtype), {"left": left.detach(), "right": right.detach()}
    if len(left) == 1:  # a vector along the tokens would have one lane in use
        formula = _sampling(left.dtype, sums=False)
        operands = {name: each[0] for name, each in operands.items()}
    slots = layout.on(left.device)
    parts = (evaluate(formula, operands | {"slots": part})._current() for part in slots.parts)
    found = [view.library.adopt(view.storage.val).reshape(-1) for view in parts]
    return found[0] if len(found) == 1 else torch.cat(found)


@cache
def _sampling(dtype: torch.dtype, sums: bool = True) -> Formula:
    tokens, like = (TOKEN,) * sums, Access("slots", (OUTPUT, INPUT))
    term = Apply("mul", (Access("left", (*tokens, OUTPUT)), Access("right", (*tokens, INPUT))))
    return Formula(Reduce(term, tokens) if sums else term, like.indices, as_dtype(dtype), like=like)


def conv2d(
    layout: Layout, x: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None, window: Window
) -> torch.Tensor:
    """Of a batch of images, in the type of `x`."""
    shape = x.shape
    key = shape[1:], x.dtype, values.shape, values.dtype, window, _described(bias)
    bound = layout.programs.get(key)
    if bound is None or not (x.is_cpu and values.is_cpu):
        _check(layout, shape[1:2], x, values, bias, *layout.shape[:2])
        if not x.is_cpu or len(layout.slots.parts) > 1:
            return by_patches(layout, x, window, lambda at: linear(layout, at, values, bias, False))
        with TorchThreads():
            bound = _remember(layout, key, _over_patches(layout, x, values, bias, window))
    x, values, out = x.contiguous(), values.contiguous(), x.new_empty((shape[0], *bound[0]))
    address = 0 if bias is None else (bias := bias.contiguous()).data_ptr()
    for n in range(shape[0]):
        image, result = (each.data_ptr() + n * each.nbytes // shape[0] for each in (x, out))
        bound[1](values.data_ptr(), image, address, result)
    return out


def by_patches(
    layout: Layout, x: torch.Tensor, window: Window, layer: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """A convolution as a linear layer over the patches of its images."""
    return layer(patches(layout, x, window).movedim(0, -1)).movedim(-1, 1).contiguous()


def patches(layout: Layout, x: torch.Tensor, window: Window) -> torch.Tensor:
    """A copy with an axis for the weight's columns, and then the result's images and places."""
    kernel = layout.shape[2:]
    view = functional.pad(x, window.margins(kernel))
    for axis, reach, step in zip((2, 3), window.reach(kernel), window.stride):
        view = view.unfold(axis, reach + 1, step)
    taps = view[..., :: window.dilation[0], :: window.dilation[1]]
    return taps.permute(1, 4, 5, 0, 2, 3).contiguous().flatten(0, 2)


def _described(bias: torch.Tensor | None) -> Hashable:
    return None if bias is None else (bias.shape, bias.dtype, bias.is_cpu)


def _check(
    layout: Layout,
    features: tuple[int, ...],
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    outputs: int,
    inputs: int,
) -> None:
    """Kernels take their operands on trust. torch raises RuntimeError for these too."""
    if features != (inputs,):
        raise RuntimeError(
            f"the input has shape {tuple(x.shape)}, but a weight of shape {layout.shape} "
            f"takes {inputs} features"
        )
    if values.shape != (layout.count,):
        raise RuntimeError(
            f"the weight stores {layout.count:,} values, but its parameter has shape "
            f"{tuple(values.shape)}; to change a weight, use `load_state_dict` or `weight.copy_`"
        )
    if bias is not None and bias.shape != (outputs,):
        raise RuntimeError(f"the bias must have shape ({outputs},), not {tuple(bias.shape)}")
    for name, other in (("weight", values), ("bias", bias)):
        if other is not None and other.device != x.device:
            raise RuntimeError(
                f"the input is on {x.device}, but the {name} is on {other.device}; "
                "move one with `.to(device)`"
            )


def _remember(layout: Layout, key: Hashable, bound: Bound) -> Bound:
    if len(layout.programs) >= _MOST_PROGRAMS:
        layout.programs.clear()
    layout.programs[key] = bound
    return bound


def _by_matmul(
    layout: Layout,
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    transposed: bool,
) -> torch.Tensor:
    """The general product, which serves GPUs and sums of formats."""
    matrix, rows = layout.matrix(values), x.detach().reshape(math.prod(x.shape[:-1]), x.shape[-1])
    out = rows @ (matrix if transposed else matrix.T)
    return (out if bias is None else out.add_(bias.detach())).to(x.dtype).contiguous()


def _over_tokens(
    layout: Layout,
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    transposed: bool,
    by_feature: bool,
) -> layers.OverTokens:
    key = x.dtype, values.dtype, None if bias is None else bias.dtype, transposed, by_feature
    if (found := layout.planned.get(key)) is None:
        layer = _layer(layout, x, values, bias, transposed)
        found = layout.planned[key] = layers.OverTokens(layer, by_feature)
    return found


def _layer(
    layout: Layout,
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    transposed: bool,
) -> layers.Layer:
    weight, hints = layout.described(as_dtype(values.dtype), transposed)
    bias_type = None if bias is None else as_dtype(bias.dtype)
    return layers.Layer(weight, hints, as_dtype(x.dtype), bias_type)


def _over_patches(
    layout: Layout, x: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None, window: Window
) -> Bound:
    channels, *kernel = layout.shape[1:]
    left, right, top, bottom = window.margins(kernel)
    padded = x.shape[2] + top + bottom, x.shape[3] + left + right
    if min(places := window.places(kernel, padded)) < 1:
        raise RuntimeError(f"a padded image of shape {padded} is smaller than the kernel's reach")
    margins = (top, bottom), (left, right)
    geometry = Geometry(
        channels, x.shape[2:], margins, kernel, window.stride, window.dilation, places
    )
    return (layout.rows, *places), over_patches(_layer(layout, x, values, bias, False), geometry)
