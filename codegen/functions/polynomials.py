"""Polynomials that are as short as a floating-point type allows, fitted when first needed."""

from collections.abc import Callable, Sequence
from functools import cache

from numpy.polynomial import Chebyshev, Polynomial

from ..kernel.nodes import Expr
from .notation import like, limits, op

_TERMS = 48  # of a Taylor series, enough for each here to converge in float64


def approximation(
    x: Expr, term: Callable[[int], float], low: float, high: float, ulps: float
) -> Expr:
    """The sum of `term(n) * x**n` on [low, high], to within about so many ulps of 1."""
    series = tuple(map(term, range(_TERMS)))
    return _evaluated(x, _economised(series, low, high, ulps * float(limits(x).eps)))


@cache
def _economised(series: Sequence[float], low: float, high: float, error: float) -> list[float]:
    """Dropping the last Chebyshev components of a series leaves nearly the best polynomial."""
    taylor = Polynomial(series).trim(error * 1e-30)
    components = taylor.convert((low, high), Chebyshev)
    kept = components.trim(error)
    dropped = (components - kept).convert(kind=Polynomial)
    return (taylor - dropped).coef[: len(kept)].tolist()


def _evaluated(x: Expr, coefficients: list[float]) -> Expr:
    """Horner's rule. A long chain would stall the processor, so it is split in two."""
    if len(coefficients) > 7:
        first, square = coefficients[0], x * x
        odd, even = (_horner(square, coefficients[start::2]) for start in (1, 2))
        return op.muladd(op.muladd(even, x, odd), x, first)
    return _horner(x, coefficients)


def _horner(x: Expr, coefficients: list[float]) -> Expr:
    first, *rest = coefficients
    return op.muladd(_horner(x, rest), x, first) if rest else like(x, first)
