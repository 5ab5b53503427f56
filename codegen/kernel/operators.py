"""Every operator: what it takes, what it gives, and its meaning as a NumPy function.

An operator's operands have one type, apart from the condition of a choice. Halves are widened
before any arithmetic.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ust.formats.dtypes import BOOL, FLOAT32, Array, DType, is_half


def real_type(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


class Operator(NamedTuple):
    arity: int
    kinds: str  # of NumPy type
    function: Callable[..., Any]
    result: Callable[[DType], DType] = lambda dtype: dtype

    def takes(self, dtype: DType) -> bool:
        return dtype.kind in self.kinds and not is_half(dtype)


def _power(base: Array, exponent: Array) -> Any:
    """A negative power of an integer, which NumPy refuses, is rounded towards zero."""
    if np.result_type(base, exponent).kind != "i":
        return np.power(base, exponent)
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return whole * ((exponent >= 0) | (abs(base) == 1))


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """NumPy may take a whole number through a float, and lose its last digits."""
    return lambda x: function(x) if np.result_type(x).kind in "fc" else x


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, [np.result_type(x)])(x)


def _complex(real: Array, imaginary: Array) -> Array:
    return np.stack([real, imaginary], -1).view(f"c{2 * real.itemsize}")[..., 0]


def _family(arity: int, kinds: str, names: str) -> dict[str, Operator]:
    return {name: Operator(arity, kinds, getattr(np, name)) for name in names.split()}


_ANY, _NUMBERS = "biufc", "iufc"
COMPARISONS = {"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal}
CHOICES = ("select", "rarely")  # their first operand is a condition

OPERATORS: dict[str, Operator] = {
    "add": Operator(2, _ANY, np.add),
    "sub": Operator(2, _NUMBERS, np.subtract),
    "mul": Operator(2, _ANY, np.multiply),
    "divide": Operator(2, "fc", np.divide),
    **_family(2, "iuf", "floor_divide remainder"),  # of integers, zero if the divisor is
    "power": Operator(2, _NUMBERS, _power),
    "min": Operator(2, _ANY, np.minimum),
    "max": Operator(2, _ANY, np.maximum),
    "and": Operator(2, "biu", np.bitwise_and),
    "or": Operator(2, "biu", np.bitwise_or),
    "xor": Operator(2, "biu", np.bitwise_xor),
    **{name: Operator(2, _ANY, test, lambda _: BOOL) for name, test in COMPARISONS.items()},
    "select": Operator(3, _ANY, np.where),
    "neg": Operator(1, _NUMBERS, np.negative),
    "sign": Operator(1, _NUMBERS, np.sign),
    "conj": Operator(1, _ANY, lambda x: np.conj(x) if np.iscomplexobj(x) else x),
    "abs": Operator(1, _ANY, np.abs, real_type),
    "real": Operator(1, _ANY, np.real, real_type),
    "imag": Operator(1, _ANY, np.imag, real_type),
    **_family(1, "fc", "sqrt exp exp2 expm1 log log2 log10 log1p"),
    **_family(1, "fc", "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"),
    "cbrt": Operator(1, "f", np.cbrt),
    "erf": Operator(1, "f", _erf),
    **{
        each.__name__: Operator(1, "biuf", _rounding(each))
        for each in (np.floor, np.ceil, np.trunc)
    },
    "rint": Operator(1, _ANY, _rounding(np.rint)),
    **_family(2, "f", "atan2 hypot copysign fmod"),
    "complex": Operator(2, "f", _complex, lambda dtype: np.dtype(f"c{2 * dtype.itemsize}")),
    # For indices. A divisor is positive, and a shift is less than the width.
    "div": Operator(2, "i", np.floor_divide),
    "mod": Operator(2, "i", np.mod),
    "shl": Operator(2, "iu", np.left_shift),
    "shr": Operator(2, "iu", np.right_shift),
    "lowest_bit": Operator(1, "i", lambda x: np.bitwise_count((~x & (x - 1)).view(np.uint64))),
    # `a * b + c`, rounded once; or rounded once only where that is no slower.
    "fma": Operator(3, "f", lambda a, b, c: a * b + c),
    "muladd": Operator(3, "f", lambda a, b, c: a * b + c),
    # What the other operators are defined with.
    "rarely": Operator(3, _ANY, np.where),  # a `select` whose condition is worth a branch
    "quotient": Operator(2, "iu", lambda a, b: (a - np.fmod(a, b)) // b),  # it must exist
    "as_bits": Operator(
        1, "f", lambda x: x.view(f"i{x.itemsize}"), lambda dtype: np.dtype(f"i{dtype.itemsize}")
    ),
    "from_bits": Operator(
        1, "i", lambda x: x.view(f"f{x.itemsize}"), lambda dtype: np.dtype(f"f{dtype.itemsize}")
    ),
}


# A float64 on its way to a half first keeps 14 bits, and sets the last if it drops any. Those pass
# through float32 unchanged, and still tell a tie from a number beside it.
DROPPED = 2**39 - 1


def rounds_twice(source: DType, dtype: DType) -> bool:
    """Whether a cast would, if it went straight through float32."""
    return is_half(dtype) and source.itemsize >= 4 and real_type(source) != FLOAT32


def converted(values: Array, dtype: DType) -> Array:
    """The meaning of a cast. It is NumPy's, but a float saturates an integer, and NaN gives 0."""
    if values.dtype.kind == "c" and dtype.kind not in "bc":
        values = values.real
    with np.errstate(all="ignore"):
        if rounds_twice(values.dtype, dtype):
            bits = values.astype(np.float64).view(np.int64)
            values = ((bits | (bits & DROPPED) + DROPPED) & ~DROPPED).view(np.float64)
        if dtype.kind not in "iu" or values.dtype.kind in "biu":
            return values.astype(dtype)
        wide, limits = values.astype(np.float64), np.iinfo(dtype)
        ends = [np.isnan(wide), wide <= limits.min, wide >= float(limits.max)]
        return np.select(
            ends, list(np.array([0, limits.min, limits.max], dtype)), wide.astype(dtype)
        )
