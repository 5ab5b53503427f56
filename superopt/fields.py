"""Exact arithmetic in two prime fields at once, in which equal programs give equal bits.

As in Mirage, q divides p - 1, and `exp` takes an exponent modulo q to a power modulo p. Every other
function is a keyed hash, which is zero at zero only if the function is. A maximum hashes all of its
arguments regardless of their order; the largest residue would let wrong rewrites through.
"""

import zlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache

import numpy as np

from ust.codegen.expression import SUM, Reducer
from ust.codegen.support import NEEDS_ANY
from ust.formats.dtypes import BOOL, Array, DType

from .interpreter import Operand
from .program import Program

P, Q = 2147483579, 1073741789
_ROOT = 4  # of unity, of order Q modulo P
_SYMMETRIC = ("max", "min", "and", "or", "xor", "add", "mul", "eq", "ne", "hypot")
_LOGIC = {"and": np.logical_and, "mul": np.logical_and, "xor": np.logical_xor}
_LOGIC |= {"or": np.logical_or, "add": np.logical_or, "max": np.logical_or, "min": np.logical_and}


class Fields:
    """A number is one int64, with its residue modulo P above its residue modulo Q."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random, self._key = random, int(random.integers(2**31))

    def junk(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.asarray(_pair(*(self.random.integers(1, each, shape) for each in (P, Q))))

    def operands(self, program: Program, extents: Mapping[str, int]) -> dict[str, Operand]:
        """Fresh values. Sparse operands have an empty row, and masks have stored zeros."""
        operands = {}
        for name in program.operands:
            shape = program.shape(name, extents)
            values, stored = self.junk(shape, BOOL), None
            if name in program.conditions:
                values = values * (self.random.random(shape) < 0.75)
            if name in program.sparse:
                stored = random_pattern(shape, self.random)
                values = values * stored
            operands[name] = Operand(np.asarray(values), stored)
        return operands

    def equal(self, first: Array, second: Array) -> bool:
        """Modulo P. The other residue only feeds `exp`."""
        return np.array_equal(_split(first)[0], _split(second)[0])

    def number(self, values: Array, dtype: DType) -> Array:
        exact = [self._constant(value) for value in values.ravel().tolist()]
        return self.cast(np.array(exact, np.int64).reshape(values.shape), dtype)

    def _constant(self, value: complex) -> int:
        if value.imag or not np.isfinite(value):
            return int(self._hash(repr(value), np.array(1)))
        return _residues(Fraction(value.real))

    def cast(self, values: Array, dtype: DType) -> Array:
        return _pair(values != 0, values != 0) if dtype == BOOL else values

    def truth(self, values: Array) -> Array:
        return values != 0

    def apply(self, operator: str, operands: Sequence[Array], dtype: DType) -> Array:
        if dtype == BOOL and operator in _LOGIC:
            return self.cast(_LOGIC[operator](*operands), BOOL)
        (p, q), (r, s) = _split(operands[0]), _split(operands[-1])
        match operator:
            case "add":
                return _pair(p + r, q + s)
            case "sub":
                return _pair(p - r, q - s)
            case "neg":
                return _pair(-p, -q)
            case "mul":
                return _pair(p * r, q * s)
            case "divide":
                return _pair(p * _power(r, P - 2, P), q * _power(s, Q - 2, Q))
            case "power" if not r.ndim and 0 < r <= 64:
                return _pair(_power(p, r, P), _power(q, r, Q))
            case "exp":
                power = _power(np.array(_ROOT), q, P)
                return _pair(power, self._hash(operator, power))
            case "eq" | "ne":
                return self.cast(np.asarray((p == r) == (operator == "eq")), BOOL)
        parts = [
            self._hash(f"{n * (operator not in _SYMMETRIC)}", x) for n, x in enumerate(operands)
        ]
        mixed = self._hash(operator, np.asarray(sum(_split(x)[0] for x in parts) % P))
        if operator in ("lt", "le"):
            mixed = self.cast(mixed & 1, BOOL)
        return mixed * ((p != 0) | (r != 0)) if operator in NEEDS_ANY else mixed

    def reduce(self, reducer: Reducer, values: Array, present: Array, dtype: DType) -> Array:
        if dtype == BOOL:
            either = _LOGIC[reducer.combine.operator] is np.logical_or  # type: ignore[attr-defined]
            found = (np.any if either else np.all)(values != 0, axis=-1, where=present)
            return self.cast(np.asarray(found), BOOL)
        terms = values if reducer == SUM else self._hash(reducer.name, values)
        total = _pair(*(each.sum(axis=-1) for each in _split(terms * present)))
        return total if reducer == SUM else self._hash(reducer.name, total)

    def _hash(self, name: str, values: Array) -> Array:
        """Of the residue modulo P alone, which is the one that `exp` keeps faithful."""
        state = np.asarray(values)
        state = np.where(state >> 31, state >> 31, state) + zlib.crc32(name.encode(), self._key)
        for multiplier in (1000003, 998244353, 69069):
            state = (state % P * multiplier + self._key) % P
            state ^= state >> 13
        return _pair(state % (P - 1) + 1, state * 48271)


def random_pattern(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    stored = np.asarray(random.random(shape) < 0.6)
    if len(shape) > 1 and shape[-2] > 2:
        stored[..., random.integers(shape[-2]), :] = False
    return stored


def _pair(p: Array, q: Array) -> Array:
    return np.asarray(p, np.int64) % P << 31 | np.asarray(q, np.int64) % Q


def _split(values: Array) -> tuple[Array, Array]:
    return values >> 31, values & (2**31 - 1)


@cache
def _residues(value: Fraction) -> int:
    p, q = (value.numerator * pow(value.denominator, -1, each) % each for each in (P, Q))
    return p << 31 | q


def _power(base: Array, exponent: Array | int, modulus: int) -> Array:
    result = np.ones((), np.int64)
    for bit in range(int(np.max(exponent, initial=1)).bit_length()):
        result = np.where(exponent >> bit & 1, result * base % modulus, result)
        base = base * base % modulus
    return result
