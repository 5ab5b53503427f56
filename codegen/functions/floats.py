"""Floating-point numbers taken apart and put together."""

import math
from fractions import Fraction

import numpy as np

from ..kernel.algebra import cast, select
from ..kernel.nodes import Call, Expr
from .notation import limits, op

PI = Fraction("3.141592653589793238462643383279502884197169399375105820974944592")
LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680009")
LOG10_2 = Fraction("0.301029995663981195213738894724493026768189881462108541310427461")


def pieces(x: Expr, number: Fraction, count: int) -> list[float]:
    """Floats of the type of `x` that add up to `number`, the largest first."""
    first = float(x.type.dtype.type(float(number)))
    return [first, *pieces(x, number - Fraction(first), count - 1)] if count else []


def short_and_rest(x: Expr, number: Fraction) -> tuple[float, float]:
    """`number`, below 1, in two parts. The first times any exponent of `x` is exact."""
    unit = Fraction(1, 2 ** (limits(x).nmant - limits(x).nexp))
    return float(number - number % unit), float(number % unit)


def bits_of(x: Expr, number: float) -> int:
    return int(np.array(number, x.type.dtype).view(f"i{x.type.dtype.itemsize}"))


def nearest_whole(x: Expr, factor: float) -> tuple[Expr, Expr]:
    """`x * factor` rounded: as a float, and in the low bits of an integer."""
    no_fraction = 1.5 * 2.0 ** limits(x).nmant
    shifted = op.muladd(x, factor, no_fraction)
    return shifted - no_fraction, op.as_bits(shifted)


def times_power_of_two(x: Expr, exponent: Expr) -> Expr:
    """`x` and the result are normal numbers."""
    return op.from_bits(op.as_bits(x) + (exponent << limits(x).nmant))


def flipped(x: Expr, bits: Expr) -> Expr:
    """`x`, negated where the top bit of `bits` is set."""
    return op.from_bits(op.as_bits(x) ^ (bits & bits_of(x, -0.0)))


def split(x: Expr) -> tuple[Expr, Expr]:
    """A whole k, and m between the roots of 1/2 and 2, such that x = m * 2**k.

    Where log(x) is not finite, k is log(x).
    """
    format, unsigned = limits(x), np.dtype(f"u{x.type.dtype.itemsize}")
    least, beyond = bits_of(x, format.tiny), bits_of(x, math.inf)
    is_unusual = cast(op.as_bits(x) - least, unsigned) >= beyond - least
    is_small = x < format.tiny
    raised = op.rarely(is_unusual, select(is_small, x * 2.0**format.nmant, x), x)
    exponent = op.as_bits(raised) - bits_of(x, math.sqrt(0.5)) >> format.nmant
    # Through 32 bits, since only AVX-512 converts a vector of 64.
    k = cast(cast(exponent, np.dtype(np.int32)), x.type.dtype)
    at_ends = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    unusual = select(is_small & (x > 0), k - format.nmant, at_ends)
    return op.rarely(is_unusual, unusual, k), times_power_of_two(raised, -exponent)


def from_library(name: str, *operands: Expr) -> Expr:
    """The C library's function, a lane at a time."""
    type = operands[0].type
    return Call(name + "f" * (type.dtype.itemsize == 4), operands, type=type)
