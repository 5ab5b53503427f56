"""The quickest way to a layer's kernel: nothing but the contents has changed since the last call.

One of Dynamo's guards compares types, layouts, devices and dispatch keys in a single native call.
Those keys also tell of autocast and function transforms, but not of every tracer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import is_grad_enabled
from torch._C import _len_torch_dispatch_stack
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]
from torch.autograd import forward_ad

from ust.planner.pipelines.layers import Run

# Of the input, the values, the bias, and whether it is transposed. None if the call is another.
Repeat: TypeAlias = Callable[[Any, Any, Any, bool], torch.Tensor | None]


def never(x: Any, values: Any, bias: Any, transposed: bool) -> None:
    return None


def repeater(
    run: Run,
    out: torch.Tensor,
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    transposed: bool,
) -> Repeat:
    """For calls like the one in which `run` took these operands."""
    operands = (x, values) if bias is None else (x, values, bias)
    fits = TensorGuards(*operands, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    state = bias is None, transposed, is_grad_enabled()
    allocate = partial(_empty_strided_cpu, tuple(out.shape), out.stride(), out.dtype)

    def repeat(x: Any, values: Any, bias: Any, transposed: bool) -> torch.Tensor | None:
        if state != (bias is None, transposed, is_grad_enabled()):
            return None
        if _len_torch_dispatch_stack() or forward_ad._current_level >= 0:
            return None
        if not (fits(x, values) if bias is None else fits(x, values, bias)):
            return None
        out, address = allocate(), 0 if bias is None else bias.data_ptr()
        run(values.data_ptr(), x.data_ptr(), address, out.data_ptr())
        return out

    return repeat
