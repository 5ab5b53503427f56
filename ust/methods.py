"""The operations that are methods and operators of a tensor."""

from typing import Any

import ust


class Algebra:
    __slots__ = ()
    __array_ufunc__ = None  # so that `ndarray @ tensor` comes to `__rmatmul__`

    def __add__(self, other: Any) -> Any:
        return ust.add(self, other)

    def __radd__(self, other: Any) -> Any:
        return ust.add(other, self)

    def __sub__(self, other: Any) -> Any:
        return ust.subtract(self, other)

    def __rsub__(self, other: Any) -> Any:
        return ust.subtract(other, self)
