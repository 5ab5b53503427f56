"""A layer's product, with no gradient: on a CPU, one look-up, one allocation and one native call.

Programs take the address of the values in each call, so they read the parameter's own memory.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from torch.nn import functional

from ust.codegen.expression import Access, Apply, Assignment, Expression, Reduce
from ust.codegen.target import host
from ust.formats.axes import Dimension
from ust.formats.dtypes import Array, accumulator_type
from ust.formats.storage import Storage
from ust.planner import memory
from ust.planner.cpu_program import CpuProgram
from ust.planner.problem import NO_HINTS, Problem
from ust.planner.strategy import choose

from ..interop.threads import follow_torch
from ..products import as_dtype
from .layouts import Layout
from .uses import Window

# Of the addresses of the values, the input, the bias and the output.
Run = Callable[[int, int, int, int], None]

BAND = 128  # tokens that meet the weight at once
_MOST_PROGRAMS = 2 * BAND
_INPUTS = ("weight", "x", "bias", "out")
_TOKEN, _OUTPUT, _INPUT = map(Dimension, "tij")


def linear(
    layout: Layout,
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    transposed: bool,
) -> torch.Tensor:
    """`x @ matrix.T + bias`, or `x @ matrix + bias` if `transposed`, in the type of `x`."""
    key = x.shape, x.dtype, values.shape, values.dtype, transposed, _described(bias)
    bound = layout.programs.get(key)
    if bound is None or not (x.is_cpu and values.is_cpu):
        rows, columns = (layout.rows, layout.columns)[:: -1 if transposed else 1]
        _check(layout, x.shape[-1:], x, values, bias, rows, columns)
        shape = *x.shape[:-1], rows
        if not x.is_cpu or len(layout.slots.parts) > 1 or not x.numel():
            return _by_matmul(layout, x, values, bias, transposed).view(shape)
        bound = _remember(layout, key, (shape, _banded(layout, x, values, bias, transposed)))
    x, values, out = x.contiguous(), values.contiguous(), x.new_empty(bound[0])
    address = 0 if bias is None else (bias := bias.contiguous()).data_ptr()
    bound[1](values.data_ptr(), x.data_ptr(), address, out.data_ptr())
    return out


def conv2d(
    layout: Layout, x: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None, window: Window
) -> torch.Tensor:
    """Of a batch of images, in the type of `x`."""
    return by_patches(layout, x, window, lambda rows: linear(layout, rows, values, bias, False))


def by_patches(
    layout: Layout, x: torch.Tensor, window: Window, layer: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """A convolution as a linear layer over the patches of its images."""
    kernel = layout.shape[2:]
    padded = functional.pad(x, window.margins(kernel))
    patches = functional.unfold(padded, kernel, window.dilation, 0, window.stride)
    shape = x.shape[0], layout.rows, *window.places(kernel, padded.shape[2:])
    return layer(patches.mT).mT.contiguous().view(shape)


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


def _remember(
    layout: Layout, key: Hashable, bound: tuple[tuple[int, ...], Run]
) -> tuple[tuple[int, ...], Run]:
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


def _banded(
    layout: Layout,
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    transposed: bool,
) -> Run:
    """Any number of tokens, a band at a time, so that the part of `x` in use stays in cache."""
    storage = layout.slots._current().storage
    storage = storage.transposed((1, 0)) if transposed else storage
    outputs, inputs = storage.shape
    weight = replace(storage, val=_like(values, *storage.val.shape))
    tokens = x.numel() // inputs

    def band(count: int) -> Run:
        layouts = {"x": _like(x, count, inputs), "out": _like(x, count, outputs)}
        layouts |= {} if bias is None else {"bias": _like(bias, outputs)}
        storages = {"weight": weight} | {
            name: Storage.dense(each) for name, each in layouts.items()
        }
        term = Apply("mul", (Access("weight", (_OUTPUT, _INPUT)), Access("x", (_TOKEN, _INPUT))))
        value: Expression = Reduce(term, (_INPUT,))
        if bias is not None:
            value = Apply("add", (value, Access("bias", (_OUTPUT,))))
        dtype = accumulator_type(as_dtype(torch.promote_types(x.dtype, values.dtype)))
        assignment = Assignment(Access("out", (_TOKEN, _OUTPUT)), value, dtype)
        problem = Problem(assignment, storages, NO_HINTS if transposed else layout.hints)
        return CpuProgram(problem, choose(problem, host()), _INPUTS).compile()

    follow_torch()
    if tokens <= BAND:
        return band(tokens)
    bands = {count: band(count) for count in {BAND, tokens % BAND} - {0}}
    size = x.element_size()

    def run(values: int, x: int, bias: int, out: int) -> None:
        for first in range(0, tokens, BAND):
            bands[min(tokens - first, BAND)](
                values, x + first * inputs * size, bias, out + first * outputs * size
            )

    return run


def _like(tensor: torch.Tensor, *shape: int) -> Array:
    return memory.layout(shape, as_dtype(tensor.dtype), range(len(shape)))
