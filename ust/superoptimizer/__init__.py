"""`ust.superoptimize`, and the same search for formulas that come from elsewhere."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ust.superopt.search import Settings

from .function import Superoptimized
from .optimized import Optimized, optimize
from .report import Report

__all__ = ["Optimized", "Report", "Settings", "Superoptimized", "optimize", "superoptimize"]


def superoptimize(function: Callable[..., Any] | None = None, *, budget: float = 30.0) -> Any:
    """A function with the same results, which runs the fastest plan that a search can find.

    `function` is made of operators and `ust` functions. The first call searches, for at most a
    third of `budget` seconds, and spends at most the rest on timing the best plans. Later calls and
    later processes reuse what it found. Also a decorator, with or without arguments.
    """
    if not budget > 0:
        raise ValueError(f"budget is a positive number of seconds, not {budget!r}")
    if function is None:
        return partial(superoptimize, budget=budget)
    if not callable(function):
        raise TypeError(f"superoptimize takes a function, not a {type(function).__name__}")
    return Superoptimized(function, Settings(seconds=budget / 3))
