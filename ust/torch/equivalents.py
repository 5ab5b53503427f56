"""torch's products and transposes, with its signatures, for operands that may be `ust.Tensor`s."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ust.codegen.expression import Access, Apply, Reduce
from ust.formats.axes import standard_dimensions
from ust.formats.dtypes import DType
from ust.planner.formulas.formula import Formula

from .. import gradients
from ..evaluation import evaluate
from ..interop.torch_dense import torch_type
from ..operations import matmul
from ..tensor import Tensor
from .structures import Structure, as_csr, is_csr

Function = Callable[..., Any]


def _product(input: Any, other: Any) -> Any:
    if not _is_aggregation(input, other):
        return matmul(input, other)
    formula, operands = _formula(input.dtype), {"A": input, "x": other}
    if not gradients.wanted(other):
        return evaluate(formula, operands)
    # Backward multiplies by the transpose, which is several times as fast from a copy in CSC.
    recorded = operands | {"A": Structure.of(input._current()).by_columns(input)}
    return gradients.evaluate(formula, recorded, lambda: evaluate(formula, operands))


def _is_aggregation(a: Any, b: Any) -> bool:
    """Whether it is a graph times the features of its nodes."""
    if not (is_csr(a) and isinstance(b, torch.Tensor) and b.layout == torch.strided):
        return False
    storage = a._current().storage
    fits = (
        b.ndim == 2 and b.shape[0] == storage.shape[1] and b.dtype == torch_type(storage.val.dtype)
    )
    return fits and storage.format.is_unique


@cache
def _formula(dtype: DType) -> Formula:
    i, j, k = standard_dimensions(3)
    term = Apply("mul", (Access("A", (i, j)), Access("x", (j, k))))
    return Formula(Reduce(term, (j,)), (i, k), dtype)


def _reduced(sparse: Any, dense: Any, reduce: str = "sum") -> Any:
    """`torch.sparse.mm`. A row without entries gives zeros."""
    if reduce == "sum":
        return _product(sparse, dense)
    if reduce not in ("mean", "max", "min", "amax", "amin"):
        raise ValueError(f'reduce is "sum", "mean", "amax" or "amin", not {reduce!r}')
    if not isinstance(dense, torch.Tensor) or dense.ndim != 2:
        raise TypeError(f'reduce="{reduce}" takes a sparse matrix, and then a dense one')
    csr = as_csr(sparse)
    lengths = Structure.of(csr._current()).lengths[:, None]
    if reduce == "mean":
        return _product(csr, dense) / lengths.clamp(min=1)
    return matmul(csr, dense, semiring=f"{reduce[-3:]}_times").masked_fill(lengths == 0, 0)


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _product(mat1, mat2)
    product = product if alpha == 1 else product * alpha
    return product + (input if beta == 1 else input * beta) if beta else product


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    product = _product(input, weight.T)
    return product if bias is None else product + bias


def _transposed(input: Tensor, dim0: int = 0, dim1: int = 1) -> Tensor:
    return input if range(2)[dim0] == range(2)[dim1] else input.T


def named(name: str) -> list[Function]:
    """torch's function, method or getter of that name."""
    found = [vars(owner).get(name) for owner in (torch, torch._C.TensorBase)]
    return [each if callable(each) else each.__get__ for each in found if each is not None]


_BY_NAME: dict[str, Function] = {
    "matmul": _product,
    "mm": lambda input, mat2: _product(input, mat2),
    "mv": lambda input, vec: _product(input, vec),
    "addmm": _addmm,
    "t": _transposed,
    "T": _transposed,
    "mT": _transposed,
    "transpose": _transposed,
    "requires_grad": lambda input: input.requires_grad,
}
EQUIVALENTS: dict[Function, Function] = {
    **{function: ours for name, ours in _BY_NAME.items() for function in named(name)},
    torch._C._sparse._sparse_addmm: _addmm,  # type: ignore[attr-defined]
    torch._C._sparse._sparse_mm: _reduced,  # type: ignore[attr-defined]
    torch.nn.functional.linear: _linear,
}
