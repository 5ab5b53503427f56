"""Arithmetic on real numbers, where NumPy's meaning is not that of an instruction."""

from ust.formats.dtypes import BOOL

from ..kernel.algebra import cast, select
from ..kernel.nodes import Expr
from .notation import Definitions, defining, is_nan, like, op

DEFINITIONS: Definitions = {}
defines = defining(DEFINITIONS, "f")


@defines("conj real", "biuf")
@defines("floor ceil trunc rint", "biu")
@defines("abs", "bu")
def _itself(x: Expr) -> Expr:
    return x


@defines("imag", "biuf")
def _nothing(x: Expr) -> Expr:
    return like(x, 0)


@defines("neg", "iu")
def _negative(x: Expr) -> Expr:
    return 0 - x


@defines("abs", "i")
def _magnitude(x: Expr) -> Expr:
    return x.max(-x)


@defines("sign", "iu")
def _integer_sign(x: Expr) -> Expr:
    return cast(x > 0, x.type.dtype) - cast(x < 0, x.type.dtype)


@defines("sign")
def _sign(x: Expr) -> Expr:
    return select(x > 0, 1, select(x < 0, -1, abs(x)))


def _extreme(a: Expr, b: Expr, is_beyond: Expr) -> Expr:
    """The inner choice is one instruction, which keeps a NaN in `a`. The outer one sets every bit.

    A reduction passes its total as `a`, so the test of `b` does not wait for it.
    """
    return select(is_nan(b), op.from_bits(op.as_bits(b) | -1), select(is_beyond, b, a))


defines("min")(lambda a, b: _extreme(a, b, b < a))
defines("max")(lambda a, b: _extreme(a, b, b > a))


def _integer_division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The processor traps on a divisor of 0, and on the smallest integer over -1."""
    flips = b.equals(-1) & (b < 0)
    divisor = select(b.equals(0) | flips, 1, b)
    quotient = op.quotient(a, divisor)
    rest = a - quotient * divisor
    too_high = cast(rest, BOOL) & ((rest < 0) ^ (b < 0))
    quotient = select(flips, -a, quotient - cast(too_high, a.type.dtype))
    return select(b.equals(0), 0, quotient), select(too_high, rest + b, rest)


def _float_division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    rest = op.fmod(a, b)
    too_high = rest.differs(0) & ((rest < 0) ^ (b < 0))
    nearly_whole = (a - rest) / b - cast(too_high, a.type.dtype)
    below = op.floor(nearly_whole)
    quotient = select(nearly_whole - below > 0.5, below + 1, below)
    quotient = select(nearly_whole.equals(0), op.copysign(0, a / b), quotient)
    rest = select(rest.equals(0), op.copysign(0, b), select(too_high, rest + b, rest))
    return select(b.equals(0), a / b, quotient), rest


def _division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return (_float_division if a.type.dtype.kind == "f" else _integer_division)(a, b)


@defines("floor_divide", "iuf")
def _floor_quotient(a: Expr, b: Expr) -> Expr:
    return _division(a, b)[0]


@defines("remainder", "iuf")
def _remainder(a: Expr, b: Expr) -> Expr:
    return _division(a, b)[1]


def repeated_product(base: Expr, count: Expr, bits: int) -> Expr:
    """`base` to the power of the low `bits` of `count`."""
    product = select(cast(count & 1, BOOL), base, 1)
    for bit in range(1, bits):
        base = base * base
        product = select(cast(count >> bit & 1, BOOL), product * base, product)
    return product


@defines("power", "iu")
def _integer_power(base: Expr, exponent: Expr) -> Expr:
    every_bit = repeated_product(base, exponent, 8 * base.type.dtype.itemsize)
    power = op.rarely(exponent > 15, every_bit, repeated_product(base, exponent, 4))
    return select((exponent < 0) & abs(base).differs(1), 0, power)
