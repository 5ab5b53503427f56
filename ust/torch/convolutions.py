"""A convolution as autograd and compilers see it.

The gradient of its input is another convolution, and that of its weight is a sampled product.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.nn import functional

from ust.formats.format import as_format
from ust.planner.candidates import Candidate

from . import layouts, primitives, programs
from .layouts import Layout
from .uses import Window


def conv2d(
    layout: Layout, x: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None, window: Window
) -> torch.Tensor:
    """As `programs.conv2d`."""
    is_traced = primitives.is_traced(x, values, bias)
    if primitives.wants_gradient(x, values, bias):
        if x.is_cpu and not is_traced:
            return _Convolution.apply(x, values, bias, layout, window)  # type: ignore[no-untyped-call]
        return programs.by_patches(
            layout, x, window, lambda rows: primitives.linear(layout, rows, values, bias, False)
        )
    if not is_traced:
        return programs.conv2d(layout, x, values, bias, window)
    padded = functional.pad(x, window.margins(layout.shape[2:]))
    shape = [layout.rows, *window.places(layout.shape[2:], padded.shape[2:])]
    return _conv2d(padded, values, bias, layout.key, shape, window.stride, window.dilation)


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


_conv2d.register_fake(lambda x, values, bias, key, shape, *_: x.new_empty(x.shape[0], *shape))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        x, values, bias, ctx.layout, ctx.window = inputs
        ctx.image = x.shape[2:]
        ctx.save_for_backward(x if values.requires_grad else None, values)
        return programs.conv2d(ctx.layout, x, values, bias, ctx.window)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> primitives.Gradients:
        (x, values), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _input_gradient(ctx.layout, grad, values, ctx.window, ctx.image) if wanted[0] else None,
            _weight_gradient(ctx.layout, grad, x, ctx.window) if wanted[1] else None,
            grad.sum((0, 2, 3)) if wanted[2] else None,
            None,
            None,
        )


class _Adjoint(NamedTuple):
    """The filters turned half a circle, with inputs and outputs exchanged."""

    layout: Layout
    slots: torch.Tensor  # where the original has each value


_adjoints: WeakKeyDictionary[Layout, _Adjoint] = WeakKeyDictionary()


def _adjoint(layout: Layout) -> _Adjoint:
    if layout not in _adjoints:
        with torch.inference_mode(False):
            numbers = torch.arange(1, layout.count + 1, device="cpu")
            turned = layout.scatter(numbers).transpose(0, 1).flip(2, 3)
            own = Layout.of(turned != 0, Candidate(as_format("csr", 2)))
            _adjoints[layout] = _Adjoint(own, own.gather(turned) - 1)
    return _adjoints[layout]


def _input_gradient(
    layout: Layout, grad: torch.Tensor, values: torch.Tensor, window: Window, image: torch.Size
) -> torch.Tensor:
    kernel, (adjoint, slots) = layout.shape[2:], _adjoint(layout)
    (left, _, top, _), (tall, wide) = window.margins(kernel), window.reach(kernel)
    if window.stride != (1, 1):  # the places that it stepped over get zeros
        sizes = [size * step for size, step in zip(grad.shape[2:], window.stride)]
        spread = grad.new_zeros(*grad.shape[:2], *sizes)
        spread[..., :: window.stride[0], :: window.stride[1]] = grad
        grad = spread
    below, right = image[0] + top - grad.shape[2], image[1] + left - grad.shape[3]
    padded = functional.pad(grad, (wide - left, right, tall - top, below))
    unit = Window((1, 1), (0, 0), window.dilation)
    return conv2d(adjoint, padded, values.index_select(0, slots), None, unit)


def _weight_gradient(
    layout: Layout, grad: torch.Tensor, x: torch.Tensor, window: Window
) -> torch.Tensor:
    patches = programs.patches(layout, x, window)
    left = grad.transpose(0, 1).reshape(layout.rows, -1)
    return primitives.sampled(layout, left.T, patches.view(layout.columns, -1).T)
