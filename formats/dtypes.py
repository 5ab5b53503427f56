"""The types of stored values and of index arrays."""

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)

INDEX_WIDTHS = (8, 16, 32, 64)
_NUMPY_TYPES = frozenset(map(np.dtype, "?bBhHiIqQefdFD"))


def bfloat16() -> DType:
    """On first use, since importing ml_dtypes takes several times as long as importing ust."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def is_bfloat16(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    return dtype == FLOAT16 or is_bfloat16(dtype)


def value_type(dtype: Any) -> DType:
    """The supported type, in native byte order, that `dtype` stands for."""
    found = bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    if not found.isnative:
        found = found.newbyteorder()
    if found not in _NUMPY_TYPES and not is_bfloat16(found):
        raise TypeError(
            f"values of type {found} are not supported; cast them to bool, an integer, "
            "float16, bfloat16, float32, float64, complex64 or complex128"
        )
    return found


def accumulator_type(dtype: DType) -> DType:
    """The type that sums of `dtype` are kept in."""
    return FLOAT32 if is_half(dtype) else dtype


def double_type(dtype: DType) -> DType:
    """float64 or complex128 for any float, and other types as they are."""
    kind = accumulator_type(dtype).kind
    return np.dtype({"f": np.float64, "c": np.complex128}.get(kind, dtype))


def index_type(bits: int, signed: bool) -> DType:
    """Narrow indices use their sign bit if they can; wide ones are signed, as in SciPy."""
    return np.dtype(f"{'int' if signed or bits >= 32 else 'uint'}{bits}")


def holds(dtype: DType, low: int, high: int) -> bool:
    """Whether an integer type holds everything in [low, high)."""
    limits = np.iinfo(dtype)
    return limits.min <= low and high - 1 <= limits.max


def narrowest_index_type(low: int, high: int, at_least: int = 8) -> DType:
    candidates = (index_type(bits, low < 0) for bits in INDEX_WIDTHS if bits >= at_least)
    return next(dtype for dtype in candidates if holds(dtype, low, high))
