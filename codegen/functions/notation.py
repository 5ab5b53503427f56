"""Operators as Python functions, so that definitions read as mathematics."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ..kernel.algebra import apply, constant
from ..kernel.nodes import Expr

Function: TypeAlias = Callable[..., Expr]
Definitions: TypeAlias = dict[tuple[str, str], Function]
F = TypeVar("F", bound=Function)


class _Operators:
    def __getattr__(self, name: str) -> Function:
        return partial(apply, name)


op = _Operators()  # `op.sqrt(x)` is `apply("sqrt", x)`


def defining(table: Definitions, usual_kinds: str) -> Callable[..., Callable[[F], F]]:
    """A decorator that enters a function in `table`, as the definition of some operators."""

    def defines(operators: str, kinds: str = usual_kinds) -> Callable[[F], F]:
        def enter(function: F) -> F:
            table.update({(name, kind): function for name in operators.split() for kind in kinds})
            return function

        return enter

    return defines


def like(x: Expr, number: Any) -> Expr:
    return constant(number, x.type.dtype)


def limits(x: Expr) -> np.finfo[Any]:
    return np.finfo(x.type.dtype)


def is_nan(x: Expr) -> Expr:
    return x.differs(x)


def is_infinite(x: Expr) -> Expr:
    return abs(x).equals(math.inf)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf
