"""Symbols that refuse whatever would mean something else on the real arrays."""

import operator
from collections.abc import Callable
from typing import Any

from ust.codegen.expression import Access
from ust.codegen.tracing.symbols import Symbol

from ..tracing import Traced


def _in_place(operation: Callable[[Any, Any], Any]) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        # A plan would leave the argument alone, and each trial as written would change it again.
        if isinstance(self.expression, Access):
            raise TypeError(
                "a superoptimized function cannot change its arguments in place; write "
                "x = x + y for x += y and its like"
            )
        return operation(self, other)

    return method


class Strict(Traced):
    __iadd__, __isub__, __imul__, __itruediv__, __ifloordiv__, __imod__ = map(
        _in_place,
        [
            operator.add,
            operator.sub,
            operator.mul,
            operator.truediv,
            operator.floordiv,
            operator.mod,
        ],
    )
    __ipow__, __imatmul__, __iand__, __ior__, __ixor__ = map(
        _in_place, [operator.pow, operator.matmul, operator.and_, operator.or_, operator.xor]
    )

    def transpose(self, *axes: Any) -> Symbol:
        if self.ndim == 2 and axes in ((0, 1), (0, -1), (-2, 1), (-2, -1)):
            raise TypeError(
                f"transpose{axes} swaps the axes in torch, but keeps them in NumPy and ust; "
                "write .mT to swap them"
            )
        return super().transpose(*axes)
