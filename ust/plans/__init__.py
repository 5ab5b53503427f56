"""`ust.plan`: what an operation will do and why, as a value that can be read and called."""

import inspect
from collections.abc import Callable
from typing import Any

import ust

from .. import operations
from ..schedules.recordings import recording
from ..sums import Sum
from ..tensor import Tensor
from .base import Plan
from .formulas import ConversionPlan, FormulaPlan
from .products import ProductPlan, SumPlan

__all__ = ["Plan", "plan"]


def plan(
    operation: Callable[..., Any], *operands: Any, target: str | None = None, **options: Any
) -> Plan:
    """Plan one of `ust`'s operations, or a method of `ust.Tensor`, for these arguments.

    `target` shows the code for another machine: avx512, avx2, sse2, neon, or a GPU such as sm_90.
    On a GPU, a product that cuSPARSE can serve is timed both ways, unless `backend` says which.
    """
    if not callable(operation) or not getattr(operation, "__module__", "").startswith("ust."):
        name = getattr(operation, "__name__", f"a {type(operation).__name__}")
        raise TypeError(
            f"plan takes one of ust's operations first, as in plan(ust.matmul, A, x), not {name}"
        )
    if getattr(operation, "forwards", False):
        operation = getattr(ust, operation.__name__)
    with recording() as nests:
        made = _planned(operation, target, inspect.signature(operation).bind(*operands, **options))
    made._nests = nests
    return made


def _planned(
    operation: Callable[..., Any], target: str | None, given: inspect.BoundArguments
) -> Plan:
    if operation not in (operations.matmul, Tensor.convert):
        return FormulaPlan(operation, target, given)
    given.apply_defaults()
    named = dict(given.arguments)
    if operation is Tensor.convert:
        return ConversionPlan(target, *named.values())
    extras = [named.pop(name) for name in ("format", "semiring", "prolog", "epilog")]
    if extras != [None] * 4 or not operations.is_plain(named["a"], named["b"], named["alpha"]):
        return FormulaPlan(operation, target, given)
    summed = any(isinstance(named[name], Sum) for name in "ab")
    return (SumPlan if summed else ProductPlan)(target, **named)
