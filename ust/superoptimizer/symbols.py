"""Symbols that refuse whatever would mean something else on the real arrays."""

from typing import Any, NoReturn

from ust.codegen.tracing.symbols import Symbol

from ..tracing import Traced


class Strict(Traced):
    def _in_place(self, other: Any) -> NoReturn:
        # A plan would leave the array, and every other name for it, as it was.
        raise TypeError(
            "a superoptimized function cannot change an array in place; write "
            "x = x + y for x += y and its like"
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _in_place
    __ipow__ = __imatmul__ = __iand__ = __ior__ = __ixor__ = _in_place

    def transpose(self, *axes: Any) -> Symbol:
        if self.ndim == 2 and axes in ((0, 1), (0, -1), (-2, 1), (-2, -1)):
            raise TypeError(
                f"transpose{axes} swaps the axes in torch, but keeps them in NumPy and ust; "
                "write .mT to swap them"
            )
        return super().transpose(*axes)
