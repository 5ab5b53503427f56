"""Complex functions, from real ones.

They avoid needless overflow and cancellation, and the sign of a zero picks the side of a branch
cut. The inverse functions and tanh follow Kahan, "Branch cuts for complex elementary functions".
"""

import math

import numpy as np

from ..kernel.algebra import cast, select
from ..kernel.nodes import Expr
from .arithmetic import repeated_product
from .notation import (
    Definitions,
    Function,
    defining,
    is_finite,
    is_infinite,
    is_nan,
    like,
    limits,
    op,
)

DEFINITIONS: Definitions = {}
defines = defining(DEFINITIONS, "c")
_LN2 = math.log(2)


def _parts(z: Expr) -> tuple[Expr, Expr]:
    return op.real(z), op.imag(z)


def _has_nan(z: Expr) -> Expr:
    x, y = _parts(z)
    return is_nan(x) | is_nan(y)


def _scaled(z: Expr, factor: Expr | float) -> Expr:
    return op.complex(*(part * factor for part in _parts(z)))


def _size(z: Expr) -> Expr:
    """The larger part's magnitude. As in `hypot`, an infinity outweighs a NaN."""
    x, y = map(abs, _parts(z))
    return select((x > y) | is_infinite(x), x, y)


def _is_huge(z: Expr) -> Expr:
    """Whether 1 is lost beside `z`."""
    return _size(z) > 1 / limits(z).eps


@defines("eq")
def _equal(a: Expr, b: Expr) -> Expr:
    return op.real(a).equals(op.real(b)) & op.imag(a).equals(op.imag(b))


@defines("ne")
def _different(a: Expr, b: Expr) -> Expr:
    return a.equals(b) ^ True


@defines("lt")
def _less(a: Expr, b: Expr) -> Expr:
    """By the real part first, as NumPy sorts."""
    (x, y), (u, v) = _parts(a), _parts(b)
    return ((x < u) & y.equals(y) & v.equals(v)) | (x.equals(u) & (y < v))


@defines("le")
def _at_most(a: Expr, b: Expr) -> Expr:
    return (a < b) | a.equals(b)


@defines("min")
def _minimum(a: Expr, b: Expr) -> Expr:
    return select(_has_nan(a) | (a <= b), a, b)


@defines("max")
def _maximum(a: Expr, b: Expr) -> Expr:
    return select(_has_nan(a) | (a >= b), a, b)


@defines("neg")
def _negative(z: Expr) -> Expr:
    return op.complex(-op.real(z), -op.imag(z))


@defines("conj")
def _conjugate(z: Expr) -> Expr:
    return op.complex(op.real(z), -op.imag(z))


@defines("rint")
def _rounded(z: Expr) -> Expr:
    return op.complex(*map(op.rint, _parts(z)))


@defines("abs")
def _magnitude(z: Expr) -> Expr:
    return op.hypot(*_parts(z))


def _normalised(z: Expr) -> tuple[Expr, Expr]:
    """`z` times a power of 4 that keeps it from the ends of the range, and that factor."""
    size, format = _size(z), limits(z)
    factor = select(size < format.tiny / format.eps, 4.0**format.nmant, like(size, 1))
    factor = select(size > format.max / 4, 0.25, factor)
    return _scaled(z, factor), factor


@defines("sign")
def _direction(z: Expr) -> Expr:
    z, _ = _normalised(z)
    (x, y), length = _parts(z), abs(z)
    lone = is_infinite(x) ^ is_infinite(y)
    on_axis = op.complex(*(select(is_infinite(part), op.sign(part), 0) for part in (x, y)))
    return select(length.equals(0), 0, select(lone, on_axis, op.complex(x / length, y / length)))


@defines("divide")
def _quotient(a: Expr, b: Expr) -> Expr:
    """Smith's method, which never squares the divisor."""
    huge = limits(a).max / 2
    shrink = select((_size(a) > huge) | (_size(b) > huge), 0.5, like(op.real(a), 1))
    (x, y), (u, v) = _parts(_scaled(a, shrink)), _parts(_scaled(b, shrink))
    # Multiplying both by -i makes the divisor's real part its larger one.
    turn = abs(u) < abs(v)
    x, y, u, v = (select(turn, *pair) for pair in ((y, x), (-x, y), (v, u), (-u, v)))
    ratio = v / u
    divisor = u + v * ratio
    by_zero = u.equals(0) & v.equals(0)
    real, imaginary = select(by_zero, x, x + y * ratio), select(by_zero, y, y - x * ratio)
    divisor = select(by_zero, 0, divisor)
    return op.complex(real / divisor, imaginary / divisor)


@defines("sqrt")
def _root(z: Expr) -> Expr:
    (x, y), (scaled, factor) = _parts(z), _normalised(z)
    larger = op.sqrt((abs(op.real(scaled)) + abs(scaled)) * 0.5) / op.sqrt(factor)
    smaller = select(larger.equals(0) | is_infinite(y), larger, abs(y) / (larger * 2))
    larger, smaller = (select(is_infinite(y), math.inf, each) for each in (larger, smaller))
    return op.complex(
        select(x < 0, smaller, larger), op.copysign(select(x < 0, larger, smaller), y)
    )


@defines("exp")
def _exponential(z: Expr) -> Expr:
    x, y = _parts(z)
    # The length may overflow where the parts do not, so it is applied in two halves.
    in_halves = x > math.log(limits(z).max) - 1
    first = op.exp(select(in_halves, x * 0.5, x))
    second = select(in_halves, first, 1)
    real, imaginary = (first * wave(y) * second for wave in (op.cos, op.sin))
    no_angle = is_infinite(x) & (is_finite(y) ^ True)
    imaginary = select(no_angle & (x < 0), 0, select(y.equals(0), y, imaginary))
    return op.complex(select(no_angle, first, real), imaginary)


@defines("exp2")
def _power_of_two(z: Expr) -> Expr:
    return op.exp(_scaled(z, _LN2))


@defines("expm1")
def _exponential_less_one(z: Expr) -> Expr:
    (x, y), (real, imaginary) = _parts(z), _parts(op.exp(z))
    sine = op.sin(y * 0.5)
    near_zero = op.expm1(x) * op.cos(y) - sine * sine * 2
    return op.complex(select(abs(x) < 1, near_zero, real - 1), imaginary)


@defines("log")
def _logarithm(z: Expr) -> Expr:
    (x, y), (scaled, factor) = _parts(z), _normalised(z)
    length, larger, smaller = abs(scaled), abs(x).max(abs(y)), abs(x).min(abs(y))
    near_one = op.log1p((larger - 1) * (larger + 1) + smaller * smaller) * 0.5
    real = select((larger > 0.5) & (larger < 2), near_one, op.log(length) - op.log(factor))
    return op.complex(real, op.atan2(y, x))


@defines("log2")
def _binary_logarithm(z: Expr) -> Expr:
    return _scaled(op.log(z), 1 / _LN2)


@defines("log10")
def _decimal_logarithm(z: Expr) -> Expr:
    return _scaled(op.log(z), 1 / math.log(10))


@defines("log1p")
def _logarithm_of_one_plus(z: Expr) -> Expr:
    x, y = _parts(z)
    real, imaginary = _parts(op.log(op.complex(x + 1, y)))
    near_zero = op.log1p(x * (x + 2) + y * y) * 0.5
    return op.complex(select((abs(x) < 0.5) & (abs(y) < 0.5), near_zero, real), imaginary)


@defines("power")
def _power(base: Expr, exponent: Expr) -> Expr:
    """As in NumPy, small whole powers are products, and so exact where they can be."""
    x, y = _parts(exponent)
    is_whole = y.equals(0) & x.equals(op.rint(x)) & (abs(x) < 100)
    product = repeated_product(base, cast(abs(x), np.dtype(f"i{x.type.dtype.itemsize}")), 7)
    whole = select(x < 0, 1 / product, product)
    power = op.rarely(is_whole ^ True, op.exp(exponent * op.log(base)), whole)
    of_zero = select(x > 0, 0, like(base, complex(math.nan, math.nan)))
    return select(exponent.equals(0), 1, select(base.equals(0), of_zero, power))


def _hyperbolic(z: Expr) -> tuple[Expr, Expr]:
    """sinh and cosh."""
    x, y = _parts(z)
    in_halves, half = abs(x) > 40, op.exp(abs(x) * 0.5)
    odd = select(in_halves, op.copysign(half * 0.5, x), op.sinh(x))
    even, rest = select(in_halves, half * 0.5, op.cosh(x)), select(in_halves, half, 1)
    no_angle = is_finite(y) ^ True
    cosine, sine = select(no_angle & is_infinite(x), 1, op.cos(y)), op.sin(y)

    def times(a: Expr, b: Expr) -> Expr:
        """Zero, if either factor is."""
        zero = op.copysign(0, a) * op.copysign(0, b)
        return select(a.equals(0) | b.equals(0), zero, a * b * rest)

    sinh = op.complex(times(odd, cosine), times(even, sine))
    return sinh, op.complex(times(even, cosine), times(odd, sine))


@defines("sinh")
def _hyperbolic_sine(z: Expr) -> Expr:
    return _hyperbolic(z)[0]


@defines("cosh")
def _hyperbolic_cosine(z: Expr) -> Expr:
    return _hyperbolic(z)[1]


@defines("tanh")
def _hyperbolic_tangent(z: Expr) -> Expr:
    x, y = _parts(z)
    tangent, sinh = op.tan(y), op.sinh(x)
    secant_squared = tangent * tangent + 1
    divisor = secant_squared * sinh * sinh + 1
    real = select(x.equals(0), x, secant_squared * op.sqrt(sinh * sinh + 1) * sinh / divisor)
    decay = op.exp(-abs(x))
    residue = select(is_finite(y) | is_finite(x), tangent / secant_squared * 4 * decay * decay, 0)
    far = abs(x) > 1 - math.log(limits(z).eps) / 2
    imaginary = select(y.equals(0), y, select(far, residue, tangent / divisor))
    real = select(far & (is_finite(y) | is_infinite(x)), op.copysign(1, x), real)
    return op.complex(real, imaginary)


def _arcs(z: Expr) -> tuple[Expr, Expr, Expr]:
    """The real parts of asin and of acos, and the imaginary part of asin."""
    (x, y), huge = _parts(z), _is_huge(z)
    a, b = _parts(op.sqrt(op.complex(1 - x, -y)))
    c, d = _parts(op.sqrt(op.complex(1 + x, y)))
    sine = op.atan2(x, select(huge, abs(y), a * c - b * d))
    cosine = op.atan2(select(huge, abs(y), a), select(huge, x, c)) * select(huge, 1, like(x, 2))
    height = op.rarely(huge, op.real(op.log(z)) + _LN2, op.asinh(a * d - b * c))
    on_axis = x.equals(0)
    return select(on_axis, x, sine), select(on_axis, math.pi / 2, cosine), op.copysign(height, y)


@defines("asin")
def _arcsine(z: Expr) -> Expr:
    angle, _, height = _arcs(z)
    return op.complex(angle, height)


@defines("acos")
def _arccosine(z: Expr) -> Expr:
    _, angle, height = _arcs(z)
    return op.complex(angle, -height)


@defines("acosh")
def _area_cosine(z: Expr) -> Expr:
    _, angle, height = _arcs(z)
    return op.complex(abs(height), op.copysign(angle, op.imag(z)))


@defines("atanh")
def _area_tangent(z: Expr) -> Expr:
    (signed, y), huge, length = _parts(z), _is_huge(z), abs(_scaled(z, 0.5))
    x = abs(signed)
    real = op.log1p(x * 4 / ((1 - x) * (1 - x) + y * y)) * 0.25
    real = op.rarely(x.equals(1) & (abs(y) < limits(z).eps), (_LN2 - op.log(abs(y))) * 0.5, real)
    far = select(is_infinite(length), 0, x * 0.25 / length / length)
    real = select(x.equals(0), 0, select(huge, far, real))
    angle = op.atan2(y * 2, (1 - x) * (1 + x) - y * y) * 0.5
    angle = select(
        huge & y.equals(y) & (x.equals(x) | is_infinite(y)), op.copysign(math.pi / 2, y), angle
    )
    return op.complex(op.copysign(real, signed), angle)


def _times_i(z: Expr) -> Expr:
    return op.complex(-op.imag(z), op.real(z))


def _turned(function: Function) -> Function:
    """`f(iz) / i`, which takes a circular function to its hyperbolic one, and back."""
    return lambda z: -_times_i(function(_times_i(z)))


defines("sin")(_turned(op.sinh))
defines("cos")(lambda z: op.cosh(_times_i(z)))
defines("tan")(_turned(op.tanh))
defines("asinh")(_turned(op.asin))
defines("atan")(_turned(op.atanh))
