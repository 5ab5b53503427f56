"""How far one result is from another, and how far rounding may take it."""

import math

import numpy as np

from ust.formats.dtypes import Array, DType, is_bfloat16


def epsilon(dtype: DType) -> float:
    """Zero for a type that does not round."""
    if is_bfloat16(dtype):
        return 2.0**-7
    return float(np.finfo(dtype).eps) if dtype.kind in "fc" else 0.0


def distance(found: Array, expected: Array) -> float:
    """The greatest, where `expected` is finite."""
    if expected.dtype.kind not in "fc":
        return float((found != expected).any())
    finite = np.isfinite(expected)
    gaps = abs(found.astype(expected.dtype)[finite] - expected[finite])
    return float(np.nan_to_num(gaps, nan=math.inf).max(initial=0))


def scale(values: Array) -> float:
    return distance(np.zeros_like(values), values)
