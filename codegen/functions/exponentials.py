"""Exponentials, logarithms, powers and their relatives, in arithmetic that vectorises."""

import math
from fractions import Fraction

from ..kernel.algebra import select
from ..kernel.nodes import Expr
from .floats import (
    LN2,
    LOG10_2,
    bits_of,
    nearest_whole,
    pieces,
    short_and_rest,
    split,
    times_power_of_two,
)
from .notation import Definitions, defining, is_finite, is_infinite, like, limits, op
from .polynomials import approximation

DEFINITIONS: Definitions = {}
defines = defining(DEFINITIONS, "f")
_LN2 = float(LN2)
_REDUCED = 0.35  # just over half of ln 2
_SQUARED = 0.0295  # just over the square of (m - 1) / (m + 1), for a mantissa m


def _exponent_range(x: Expr) -> tuple[int, int]:
    """Powers of two that round to zero and to infinity."""
    return limits(x).minexp - limits(x).nmant - 2, limits(x).maxexp


def _clamped(x: Expr) -> Expr:
    low, high = _exponent_range(x)
    return x.max(low * _LN2).min((high + 0.25) * _LN2)


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    """An integer k and a small r, such that exp(x) = exp(r) * 2**k."""
    (k, exponent), (short, rest) = nearest_whole(x, 1 / _LN2), short_and_rest(x, LN2)
    return exponent, op.muladd(k, -rest, op.muladd(k, -short, x))


def _curvature(r: Expr, ulps: float) -> Expr:
    """(exp(r) - 1 - r) / r**2."""
    return approximation(r, lambda n: 1 / math.factorial(n + 2), -_REDUCED, _REDUCED, ulps)


def _small_exp(r: Expr) -> Expr:
    return op.muladd(op.muladd(_curvature(r, 2), r, 1), r, 1)


def _small_expm1(r: Expr) -> Expr:
    return op.muladd(_curvature(r, 0.7), r * r, r)


def _power_of_two(x: Expr, exponent: Expr, factor: float = 1) -> Expr:
    return times_power_of_two(like(x, factor), exponent)


def _scaled(value: Expr, exponent: Expr, is_negative: Expr) -> Expr:
    """`value * 2**exponent`, by two factors so that it may overflow or be subnormal."""
    last = select(is_negative, 2.0**-64, like(value, 2))
    first = (
        (exponent << limits(value).nmant) + bits_of(value, 1) + bits_of(value, 1) - op.as_bits(last)
    )
    return value * op.from_bits(first) * last


@defines("exp")
def _exp(x: Expr) -> Expr:
    low, high = _exponent_range(x)
    exponent, r = _reduced(x.min(high * _LN2 + 0.1))
    # Some processors are slow to underflow, and a masked softmax is full of minus infinity.
    return select(x < low * _LN2, 0, _scaled(_small_exp(r), exponent, x < 0))


@defines("exp2")
def _exp2(x: Expr) -> Expr:
    low, high = _exponent_range(x)
    x = x.max(low).min(high)
    k, exponent = nearest_whole(x, 1)
    return _scaled(_small_exp((x - k) * _LN2), exponent, x < 0)


def _fraction_of_expm1(x: Expr, fraction: float) -> Expr:
    """A smaller `fraction`, which is a power of two, overflows later."""
    exponent, r = _reduced(x)
    scale = _power_of_two(x, exponent, fraction)
    return op.muladd(scale, _small_expm1(r), scale - fraction)


def _unless_tiny(x: Expr, value: Expr) -> Expr:
    """For a function that starts as `x` does."""
    return select(abs(x) < limits(x).eps / 4, x, value)


@defines("expm1")
def _expm1(x: Expr) -> Expr:
    return _unless_tiny(x, _fraction_of_expm1(_clamped(x.max(-40)), 0.5) * 2)


def _hyperbolic_size(x: Expr) -> Expr:
    return abs(x).min((limits(x).maxexp + 1.25) * _LN2)


@defines("sinh")
def _sinh(x: Expr) -> Expr:
    half = _fraction_of_expm1(_hyperbolic_size(x), 0.25) * 2
    finite = half.min(1e30)
    return _unless_tiny(x, op.copysign(op.muladd(finite / (finite + 0.5), 0.5, half), x))


@defines("cosh")
def _cosh(x: Expr) -> Expr:
    exponent, r = _reduced(_hyperbolic_size(x))
    half = _small_exp(r) * _power_of_two(x, exponent, 0.25) * 2
    return half + 0.25 / half


@defines("tanh")
def _tanh(x: Expr) -> Expr:
    rise = _fraction_of_expm1((abs(x) * 2).min(40), 1)
    return op.copysign(rise / (rise + 2), x)


def _small_log1p(f: Expr) -> Expr:
    """2 atanh(s), arranged so that the rounding of s hardly matters."""
    s = f / (f + 2)
    z = s * s
    tail = approximation(z, lambda n: 2 / (2 * n + 3), 0, _SQUARED, 8)
    return op.muladd(s, op.muladd(z, tail, -f), f)


def _plus_multiple(value: Expr, k: Expr, number: Fraction) -> Expr:
    short, rest = short_and_rest(value, number)
    return op.muladd(k, short, op.muladd(k, rest, value))


@defines("log")
def _log(x: Expr) -> Expr:
    k, mantissa = split(x)
    return _plus_multiple(_small_log1p(mantissa - 1), k, LN2)


@defines("log2")
def _log2(x: Expr) -> Expr:
    k, mantissa = split(x)
    return op.muladd(_small_log1p(mantissa - 1), 1 / _LN2, k)


@defines("log10")
def _log10(x: Expr) -> Expr:
    k, mantissa = split(x)
    return _plus_multiple(_small_log1p(mantissa - 1) * math.log10(math.e), k, LOG10_2)


@defines("log1p")
def _log1p(x: Expr) -> Expr:
    total = x + 1
    lost = select((total > 0) & (total < math.inf), (x - (total - 1)) / total, 0)
    return op.copysign(op.log(total) + lost, x)


def _area(size: Expr, excess: Expr) -> Expr:
    """log(1 + excess), which tends to log(2 size). Far out, `excess` may have overflowed."""
    is_far = size > 1 / limits(size).eps
    return op.log1p(select(is_far, size, excess)) + select(is_far, _LN2, like(size, 0))


@defines("asinh")
def _asinh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    return op.copysign(_area(size, size + square / (op.sqrt(square + 1) + 1)), x)


@defines("acosh")
def _acosh(x: Expr) -> Expr:
    above = select(x < 1, math.nan, x - 1)
    return _area(x, above + op.sqrt(above * (x + 1)))


@defines("atanh")
def _atanh(x: Expr) -> Expr:
    size = abs(x)
    return op.copysign(op.log1p(size * 2 / (1 - size)) * 0.5, x)


def _exact_product(a: Expr, b: Expr | float) -> tuple[Expr, Expr]:
    product = a * b
    return product, op.fma(a, b, -product)


def _exact_sum(larger: Expr, smaller: Expr) -> tuple[Expr, Expr]:
    total = larger + smaller
    return total, larger - total + smaller


def _precise_log(x: Expr) -> tuple[Expr, Expr]:
    """log(x) as a sum of two floats, since a power multiplies its error by up to 700."""
    k, mantissa = split(x)
    f, inverse = mantissa - 1, 2 / (mantissa + 1)
    # The logarithm of the mantissa is u + u**3 / 12 + u**5 / 80 + ...
    u = f * inverse
    u_error = op.fma(u, f * -0.5, f - u) * inverse
    square, square_error = _exact_product(u, u)
    cube, cube_error = _exact_product(square, u)
    twelfth, twelfth_error = pieces(x, Fraction(1, 12), 2)
    second, error = _exact_product(cube, twelfth)
    tail = approximation(square, lambda n: 0.25 ** (n + 2) / (2 * n + 5), 0, 4 * _SQUARED, 0.1)
    error = op.muladd(op.muladd(square_error, u, cube_error), twelfth, error)
    error += op.muladd(u_error * 0.25, square, u_error)
    error = op.muladd(cube, op.muladd(square, tail, twelfth_error), error)
    short, rest = short_and_rest(x, LN2)
    small, small_error = _exact_sum(u, second)
    total, total_error = _exact_sum(k * short, small)
    # The first float does not wait for the errors, so that the exponential can start.
    rough = op.muladd(cube * square, 1 / 80, op.muladd(cube, twelfth, op.muladd(k, _LN2, u)))
    return rough, op.muladd(k, rest, total - rough) + (small_error + total_error) + error


def _positive_power(x: Expr, y: Expr) -> Expr:
    """Within half an ulp before its last rounding, so a power that is a float comes out exactly."""
    logarithm, logarithm_error = _precise_log(x)
    product, error = _exact_product(logarithm, y)
    inside = _clamped(product)
    error = select(inside.equals(product), op.muladd(logarithm_error, y, error), 0)
    (k, exponent), (short, rest) = nearest_whole(inside, 1 / _LN2), short_and_rest(x, LN2)
    most, least = op.muladd(k, -short, inside), op.muladd(k, -rest, error)
    r = most + least
    return _scaled(op.muladd(_curvature(r, 0.2), r * r, least) + most + 1, exponent, product < 0)


@defines("power")
def _power(x: Expr, y: Expr) -> Expr:
    size = abs(x)
    usual = _positive_power(size, y)
    is_extreme = (
        (size.equals(0) | is_infinite(x) | is_infinite(y)) & size.equals(size) & y.equals(y)
    )
    power = select(is_extreme, select((size > 1) ^ (y < 0), math.inf, like(x, 0)), usual)
    is_whole = y.equals(op.trunc(y))
    is_odd = is_whole & (y * 0.5).differs(op.trunc(y * 0.5))
    power = select(is_odd, op.copysign(power, x), power)
    power = select((x < 0) & is_finite(x) & (is_whole ^ True), math.nan, power)
    power = select(y.equals(0) | x.equals(1) | (size.equals(1) & is_infinite(y)), 1, power)
    return op.rarely(((x > 0) & is_finite(x) & is_finite(y)) ^ True, power, usual)


def _binomial(top: float, n: int) -> float:
    return math.prod((top - m) / (m + 1) for m in range(n))


@defines("cbrt")
def _cbrt(x: Expr) -> Expr:
    """A guess with half the digits, then one step of Newton's method."""
    k, mantissa = split(abs(x))
    third, exponent = nearest_whole(k, 1 / 3)
    left_over = op.muladd(third, -3, k)

    def power(base: float) -> Expr:
        return select(left_over > 0, base, select(left_over < 0, 1 / base, like(x, 1)))

    ulps = 0.1 / math.sqrt(limits(x).eps)
    guess = approximation(mantissa - 1, lambda n: _binomial(1 / 3, n), -0.293, 0.415, ulps)
    guess *= power(math.cbrt(2))
    square = guess * guess
    root = guess - op.muladd(square, guess, -mantissa * power(2)) / (square * 3)
    return select(is_finite(k), op.copysign(times_power_of_two(root, exponent), x), x)


def _erf_between(x: Expr, low: float, high: float) -> Expr:
    """From the Taylor series about the middle, whose terms are Hermite polynomials."""
    middle = (low + high) / 2
    terms = [math.erf(middle), 2 / math.sqrt(math.pi) * math.exp(-middle * middle)]

    def term(n: int) -> float:
        if n == len(terms):
            terms.append(-2 * (middle * terms[-1] + (n - 2) / (n - 1) * terms[-2]) / n)
        return terms[n]

    return approximation(x - middle, term, low - middle, high - middle, 0.15)


@defines("erf")
def _erf(x: Expr) -> Expr:
    def term(n: int) -> float:
        """Of erf(x) / x - 1."""
        return 2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) - (n == 0)

    size = abs(x)
    if x.type.dtype.itemsize == 4:
        outer = select(size > 3.92, 1, _erf_between(size, 1, 3.92))
    else:
        far = select(size < 4.2, _erf_between(size, 2.6, 4.2), _erf_between(size, 4.2, 6))
        outer = op.rarely(size > 2.6, select(size > 6, 1, far), _erf_between(size, 1, 2.6))
    inner = op.muladd(approximation(x * x, term, 0, 1, 0.3), x, x)
    return select(size > 1, op.copysign(outer.min(1), x), inner)
