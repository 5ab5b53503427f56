"""Recognising, among torch's calls, those that a sparse weight can serve."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.nn import functional

Pair = tuple[int, int]

# What a tensor tells without being read.
METADATA = frozenset(
    {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "stride"}
    | {"storage_offset", "is_contiguous", "dtype", "element_size", "itemsize", "nbytes", "layout"}
    | {"is_floating_point", "is_complex", "device", "get_device", "is_cpu", "is_cuda", "is_meta"}
    | {"is_sparse", "is_nested", "is_quantized", "requires_grad", "is_leaf", "grad_fn", "__hash__"}
)

# Attention hands itself over as a whole to whoever overrides a weight. This is its body, which
# goes on to call `linear`.
ATTENTION = "multi_head_attention_forward"
attention = FunctionType(
    functional.multi_head_attention_forward.__code__,
    vars(functional) | {"has_torch_function": lambda arguments: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)


def name_of(function: Callable[..., Any]) -> str:
    """As in `shape`, for a getter, and `data=`, for a setter."""
    name = getattr(function, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    descriptor = function.__self__  # type: ignore[attr-defined]
    return getattr(descriptor, "fget", descriptor).__name__ + "=" * (name == "__set__")


def writes_unseen(function: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    """Whether a call may write to a tensor without counting it. Raises if it may do so later."""
    name = name_of(function)
    lends = name == "__dlpack__" and not options.get("copy")
    if lends or name == "irecv" or options.get("async_op"):
        raise RuntimeError(
            f"what is written after `{name}` returns would never reach the sparse weight; "
            "pass a `clone()`, and `copy_` it back"
        )
    is_collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed")
    return is_collective or name.startswith("_fused_") or name in ("apply_", "map_", "map2_")


def is_channels_last(images: torch.Tensor) -> bool:
    return not images.is_contiguous() and images.stride(1) == 1


class Part(NamedTuple):
    """Some rows of a weight, perhaps transposed."""

    start: int
    stop: int
    transposed: bool = False

    def of(self, weight: torch.Tensor) -> torch.Tensor:
        rows = weight[self.start : self.stop]
        return rows.T if self.transposed else rows

    def viewed(self, method: str, *arguments: Any, **options: Any) -> Part | list[Part] | None:
        """What a method of a matrix makes of this part, if that is made of parts."""
        if options not in ({}, {"dim": 0}):
            return None
        swaps = method == "transpose" and arguments in ((0, 1), (1, 0), (-1, -2), (-2, -1))
        if swaps or method in ("t", "T", "mT"):
            return Part(self.start, self.stop, not self.transposed)
        if method not in ("chunk", "split") or self.transposed or arguments[1:] not in ((), (0,)):
            return None
        count, sizes = self.stop - self.start, arguments[0]
        if isinstance(sizes, int) and sizes > 0:
            size = -(-count // sizes) if method == "chunk" else sizes
            sizes = [min(size, count - first) for first in range(0, count, size)]
        if not isinstance(sizes, list | tuple) or sum(sizes) != count or min(sizes) < 0:
            return None
        return [Part(*ends) for ends in pairwise(accumulate([self.start, *sizes]))]


class Window(NamedTuple):
    """How a convolution moves over an image."""

    stride: Pair
    padding: Pair | str
    dilation: Pair
    groups: int = 1

    def reach(self, kernel: Sequence[int]) -> list[int]:
        """How far the last tap is from the first, along each axis."""
        return [apart * (size - 1) for apart, size in zip(self.dilation, kernel)]

    def margins(self, kernel: Sequence[int]) -> list[int]:
        """Left, right, top and bottom, as `pad` takes them."""
        if isinstance(self.padding, str):
            totals = self.reach(kernel) if self.padding == "same" else [0, 0]
        else:
            totals = [2 * each for each in self.padding]
        return [side for total in totals[::-1] for side in (total // 2, total - total // 2)]

    def places(self, kernel: Sequence[int], padded: Sequence[int]) -> list[int]:
        """The height and width of the result, for an image that has its margins."""
        steps = zip(padded, self.reach(kernel), self.stride)
        return [(size - reach - 1) // stride + 1 for size, reach, stride in steps]


class Product(NamedTuple):
    """`x @ weight.T + bias`; or `x @ weight + bias`, if `across`; or a convolution."""

    x: Any
    weight: Any
    bias: Any = None
    across: bool = False
    window: Window | None = None

    def obstacle(self, shape: Sequence[int], part: Part) -> str | None:
        """Why a part of a sparse weight of this shape cannot serve, if it cannot."""
        if len(shape) != (2 if self.window is None else 4):
            return f"it has {len(shape)} axes"
        if self.window is not None and self.window.groups != 1:
            return "its convolution has groups"
        if self.across != part.transposed and part.stop - part.start != shape[0]:
            return "a product sums over only some of its rows"
        return None


def _linear(input: Any, weight: Any, bias: Any = None) -> Product:
    return Product(input, weight, bias)


def _matmul(input: Any, other: Any = None, mat2: Any = None, out: Any = None) -> Product | None:
    return Product(input, mat2 if other is None else other, None, True) if out is None else None


def _addmm(input: Any, mat1: Any, mat2: Any, **options: Any) -> Product | None:
    return None if options else Product(mat1, mat2, input, True)


def _conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Product | None:
    margins = padding if isinstance(padding, str) else _pair(padding)
    window = Window(_pair(stride), margins, _pair(dilation), groups)
    known = margins == "valid" or (margins == "same" and window.stride == (1, 1))
    is_sound = known if isinstance(margins, str) else min(margins) >= 0
    if not is_sound or min(*window.stride, *window.dilation) < 1:
        return None  # torch itself will say what is wrong
    return Product(input, weight, bias, False, window)


def _pair(value: Any) -> Pair:
    return (value[0], value[-1]) if isinstance(value, list | tuple) else (value, value)


_PRODUCTS: dict[str, Callable[..., Product | None]] = {
    "linear": _linear,
    "conv2d": _conv2d,
    "addmm": _addmm,
    **dict.fromkeys(["matmul", "__matmul__", "mm"], _matmul),
}


def product_of(name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Product | None:
    return _PRODUCTS[name](*arguments, **options) if name in _PRODUCTS else None
