"""The types of results, by the rules of the operands' library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import TYPE_CHECKING, Any

from ust.formats.dtypes import BOOL, FLOAT16, INT64, UINT64, DType, accumulator_type

if TYPE_CHECKING:
    from .symbols import Symbol

_WEAK = {"b": True, "i": 1, "u": 1, "f": 1.0, "c": 1j}


class Types:
    """`promote` is the library's rule for two types, or for a type and a Python number."""

    def __init__(self, promote: Callable[[DType, Any], DType]) -> None:
        self._promote = promote
        # In torch, a float outranks any integer, and an array without axes counts as a number.
        self._by_kind = promote(INT64, FLOAT16) == FLOAT16

    def common(self, symbols: Sequence[Symbol]) -> DType:
        """Python's numbers are weak: they give their kind, but not their width."""
        has_axes = any(each.shape for each in symbols)

        def is_weak(symbol: Symbol) -> bool:
            if self._by_kind and has_axes:
                return not symbol.shape
            return type(symbol.number) in (bool, int, float, complex)

        strong = [each.dtype for each in symbols if not is_weak(each)]
        weak = sorted(filter(is_weak, symbols), key=lambda each: each.number is not None)
        return reduce(self._with_weak, weak, reduce(self._promote, strong or [BOOL]))

    def _with_weak(self, dtype: DType, symbol: Symbol) -> DType:
        """An array without axes keeps its width if its kind outranks the integers around it."""
        promoted = self._promote(dtype, _WEAK[accumulator_type(symbol.dtype).kind])
        outranks = symbol.number is None and dtype.kind in "biu" and promoted != dtype
        return symbol.dtype if outranks else promoted

    def of_quotient(self, dtype: DType) -> DType:
        return self._promote(dtype, 1.0)

    def inexact(self, dtype: DType) -> DType:
        """The type of a sine."""
        if dtype.kind not in "biu":
            return dtype
        return self._promote(dtype, 1.0 if self._by_kind else FLOAT16)

    def of_sum(self, dtype: DType) -> DType:
        if dtype.kind not in "biu":
            return dtype
        return UINT64 if dtype.kind == "u" and not self._by_kind else INT64


types_of = cache(Types)
