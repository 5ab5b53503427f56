"""Gradients through torch's autograd. Only the modules that need torch import it."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from ust.codegen.expression import Access
from ust.formats.axes import standard_dimensions
from ust.formats.dtypes import DType
from ust.planner.formulas.formula import Formula

__all__ = ["copied", "evaluate", "paused", "wanted"]


def wanted(*operands: Any) -> bool:
    """Whether torch is recording, and some operand requires a gradient."""
    if (torch := sys.modules.get("torch")) is not None:
        for operand in operands:
            if getattr(operand, "requires_grad", False):
                return torch.is_grad_enabled()
    return False


def paused() -> AbstractContextManager[object]:
    """Inside, no gradient is wanted."""
    torch = sys.modules.get("torch")
    return nullcontext() if torch is None else torch.no_grad()


def evaluate(
    formula: Formula, operands: Mapping[str, Any], compute: Callable[[], Any] | None = None
) -> Any:
    """As `ust.evaluation.evaluate`, and recorded by torch. A dense result is torch's.

    `compute` is a quicker way to the same result, if the caller knows one.
    """
    if formula.placement is not None:
        return _module("placement").evaluate(formula, operands)
    return _module("function").evaluate(formula, operands, compute)


def copied(tensor: Any, dtype: DType, compute: Callable[[], Any]) -> Any:
    """`compute()`, a new tensor that equals `tensor` wherever it has an entry."""
    if not wanted(tensor):
        return compute()
    return evaluate(_identity(tensor.ndim, dtype), {"A": tensor}, compute)


@lru_cache(maxsize=256)
def _identity(ndim: int, dtype: DType) -> Formula:
    indices = tuple(standard_dimensions(ndim))
    return Formula(Access("A", indices), indices, dtype)


@cache
def _module(name: str) -> Any:
    return import_module(f"{__name__}.{name}")
