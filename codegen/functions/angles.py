"""Trigonometry and remainders, in arithmetic that vectorises."""

import math

from ust.formats.dtypes import BOOL

from ..kernel.algebra import cast, select
from ..kernel.nodes import Expr
from .floats import PI, flipped, from_library, nearest_whole, pieces
from .notation import Definitions, defining, is_infinite, like, limits, op
from .polynomials import approximation

DEFINITIONS: Definitions = {}
defines = defining(DEFINITIONS, "f")
_SQUARED = 0.63  # just over the square of an eighth of a turn


def _quadrant(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The number of quarter turns nearest to |x|, and the sine and cosine of the rest."""
    r = abs(x)
    k, quarters = nearest_whole(r, 2 / math.pi)
    for piece in pieces(x, PI / 2, 3):
        r = op.fma(k, -piece, r)
    z = r * r
    odd = approximation(z, lambda n: -((-1) ** n) / math.factorial(2 * n + 3), 0, _SQUARED, 0.4)
    even = approximation(z, lambda n: -((-1) ** n) / math.factorial(2 * n + 2), 0, _SQUARED, 0.4)
    return quarters, op.muladd(odd, r * z, r), op.muladd(even, z, 1)


def _sign_bit(x: Expr, bits: Expr, number: int) -> Expr:
    return bits << 8 * x.type.dtype.itemsize - 1 - number


def _unless_far(name: str, x: Expr, value: Expr) -> Expr:
    """Far out, three floats hold too few of the digits of pi."""
    return op.rarely(abs(x) > 2.0 ** (limits(x).nmant // 2 + 5), from_library(name, x), value)


@defines("sin")
def _sin(x: Expr) -> Expr:
    quarters, sine, cosine = _quadrant(x)
    size = select(cast(quarters & 1, BOOL), cosine, sine)
    return _unless_far("sin", x, flipped(size, _sign_bit(x, quarters, 1) ^ op.as_bits(x)))


@defines("cos")
def _cos(x: Expr) -> Expr:
    quarters, sine, cosine = _quadrant(x)
    size = select(cast(quarters & 1, BOOL), sine, cosine)
    return _unless_far("cos", x, flipped(size, _sign_bit(x, quarters + 1, 1)))


@defines("tan")
def _tan(x: Expr) -> Expr:
    quarters, sine, cosine = _quadrant(x)
    is_odd = cast(quarters & 1, BOOL)
    size = select(is_odd, cosine, sine) / select(is_odd, sine, cosine)
    return _unless_far("tan", x, flipped(size, _sign_bit(x, quarters, 0) ^ op.as_bits(x)))


def _folded_arcsine(x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| is over a half. If so half of acos |x|, and otherwise asin |x|."""
    size = abs(x)
    is_steep = size > 0.5
    z = select(is_steep, op.muladd(size, -0.5, 0.5), x * x)
    s = select(is_steep, op.sqrt(z), size)
    tail = approximation(
        z, lambda n: math.comb(2 * n + 2, n + 1) / (4 ** (n + 1) * (2 * n + 3)), 0, 0.25, 0.8
    )
    return is_steep, op.muladd(tail, s * z, s)


@defines("asin")
def _asin(x: Expr) -> Expr:
    is_steep, angle = _folded_arcsine(x)
    return op.copysign(select(is_steep, op.muladd(angle, -2, math.pi / 2), angle), x)


@defines("acos")
def _acos(x: Expr) -> Expr:
    is_steep, angle = _folded_arcsine(x)
    signed = op.copysign(angle, x)
    steep = op.muladd(signed, 2, select(x < 0, math.pi, like(x, 0)))
    return select(is_steep, steep, math.pi / 2 - signed)


def _first_quadrant_angle(y: Expr, x: Expr) -> Expr:
    """Measured from the nearest of the two axes and the diagonal."""
    ratio = math.tan(math.pi / 8)
    is_flat, is_steep = y <= x * ratio, x < y * ratio
    rise = select(is_flat, y, select(is_steep, -x, y - x))
    t = rise / select(is_flat, x, select(is_steep, y, y + x))
    z = t * t
    tail = approximation(z, lambda n: -((-1) ** n) / (2 * n + 3), 0, ratio**2, 1.5)
    start = select(is_flat, 0, select(is_steep, math.pi / 2, like(x, math.pi / 4)))
    return start + op.muladd(tail, t * z, t)


@defines("atan")
def _atan(x: Expr) -> Expr:
    return op.copysign(_first_quadrant_angle(abs(x), like(x, 1)), x)


@defines("atan2")
def _atan2(y: Expr, x: Expr) -> Expr:
    height, width = abs(y), abs(x)
    total = height + width
    angle = select(total.equals(0), 0, _first_quadrant_angle(height, width))
    angle = op.copysign(select(op.as_bits(x) < 0, math.pi - angle, angle), y)
    is_extreme = is_infinite(total) | ((total < limits(x).tiny * 4) & (total > 0))
    return op.rarely(is_extreme, from_library("atan2", y, x), angle)


@defines("hypot")
def _hypot(x: Expr, y: Expr) -> Expr:
    format, squares = limits(x), op.muladd(x, x, y * y)
    is_small, step = squares < format.tiny / format.eps, 2.0 ** (format.maxexp * 3 // 4)
    factor = select(is_small, step, like(x, 1 / step))
    a, b = x * factor, y * factor
    scaled = op.sqrt(op.muladd(a, a, b * b)) * select(is_small, 1 / step, like(x, step))
    scaled = select(is_infinite(x) | is_infinite(y), math.inf, scaled)
    return op.rarely(is_small | ((squares < math.inf) ^ True), scaled, op.sqrt(squares))


@defines("fmod")
def _fmod(a: Expr, b: Expr) -> Expr:
    """A quotient that a float holds exactly is at most one too large."""
    size, divisor = abs(a), abs(b)
    quotient = op.trunc(size / divisor)
    rest = op.fma(-quotient, divisor, size)
    rest = op.copysign(select(rest < 0, rest + divisor, rest), a)
    is_extreme = (quotient > 1 / limits(a).eps) | is_infinite(b)
    return op.rarely(is_extreme, from_library("fmod", a, b), rest)
