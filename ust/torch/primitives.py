"""The products that autograd and compilers see.

A custom operator names a weight by its values and its layout's key. Calling one takes ten times as
long as a small product, so it is used only while something traces. `linear` and `sampled` are
bilinear, and each gradient of either is one of the two, so they differentiate to any order.
"""

from typing import Any

import torch

from . import layouts, programs
from .layouts import Layout

Gradients = tuple[torch.Tensor | None, ...]
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def linear(
    layout: Layout,
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    transposed: bool,
) -> torch.Tensor:
    """As `programs.linear`."""
    arguments = x, values, bias, layout.key, layout.columns if transposed else layout.rows
    if is_traced(x, values, bias):
        return _linear(*arguments, transposed)
    if wants_gradient(x, values, bias):
        return _Linear.apply(*arguments, transposed)  # type: ignore[no-untyped-call]
    return programs.linear(layout, x, values, bias, transposed)


def sampled(layout: Layout, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """As `programs.sampled`."""
    if is_unobserved(left, right):
        return programs.sampled(layout, left, right)
    return _sampled(left, right, layout.key, layout.count)


def is_unobserved(*tensors: torch.Tensor | None) -> bool:
    """Whether a kernel may work on their memory behind torch's back."""
    return not (is_traced(*tensors) or wants_gradient(*tensors))


def is_traced(*tensors: torch.Tensor | None) -> bool:
    """Whether something watches each operator, or some tensor has no memory."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    if torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active():
        return True
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    for each in tensors:
        if each is not None and (type(each) not in _PLAIN or each.is_meta or is_batched(each)):
            return True
    return False


def wants_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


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
    return programs.sampled(layouts.by_key(key), left, right)


@torch.library.custom_op("ust::entries", mutates_args=())
def entries(key: int, count: int) -> torch.Tensor:
    return layouts.by_key(key).entries().contiguous()


_linear.register_fake(lambda x, values, bias, key, outputs, _: x.new_empty(*x.shape[:-1], outputs))
_sampled.register_fake(lambda left, right, key, count: left.new_empty(count))
entries.register_fake(lambda key, count: torch.empty(2, count, dtype=torch.int64, device="cpu"))


def _keep_linear(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    x, values, _, key, _, ctx.transposed = inputs
    ctx.layout = layouts.by_key(key)
    ctx.save_for_backward(x if values.requires_grad else None, values)


def _linear_gradients(ctx: Any, grad: torch.Tensor) -> Gradients:
    (x, values), layout, wanted = ctx.saved_tensors, ctx.layout, ctx.needs_input_grad
    of_x = of_values = None
    if wanted[0]:
        of_x = linear(layout, grad, values, None, not ctx.transposed)
    if wanted[1]:
        left, right = (x, grad) if ctx.transposed else (grad, x)
        of_values = sampled(layout, _as_rows(left), _as_rows(right))
    return of_x, of_values, _as_rows(grad).sum(0) if wanted[2] else None, None, None, None


def _keep_sampled(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.layout = layouts.by_key(inputs[2])
    ctx.save_for_backward(*inputs[:2])


def _sampled_gradients(ctx: Any, grad: torch.Tensor) -> Gradients:
    (left, right), layout = ctx.saved_tensors, ctx.layout
    of_left = linear(layout, right, grad, None, False)
    return of_left, linear(layout, left, grad, None, True), None, None


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


_linear.register_autograd(_linear_gradients, setup_context=_keep_linear)
_sampled.register_autograd(_sampled_gradients, setup_context=_keep_sampled)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        _keep_linear(ctx, inputs)
        x, values, bias, *_ = inputs
        return programs.linear(ctx.layout, x, values, bias, ctx.transposed)

    backward = staticmethod(_linear_gradients)
