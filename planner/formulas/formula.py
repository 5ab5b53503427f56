"""What an operation asks of the planner."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ust.codegen.expression import Access, Expression
from ust.formats.axes import Dimension
from ust.formats.dtypes import DType
from ust.formats.format import TensorFormat


class Placement(NamedTuple):
    """Where each entry of a sparse result goes instead. No two go to one place."""

    coordinates: tuple[Expression, ...]  # of the result's indices, computed in int64
    shape: tuple[int, ...]
    ordered: bool = False  # a promise that C order is kept, which saves a sort


@dataclass(frozen=True)
class Formula:
    """`result[indices] = value`. Every index but `ORIGIN` is a subscript of some operand.

    Reductions may nest. Unless `format` or `like` says otherwise, the result is dense exactly when
    the value's support is everywhere.
    """

    value: Expression
    indices: tuple[Dimension, ...]
    dtype: DType
    format: TensorFormat | None = None
    # The result has this operand's slots, in their order, and each gets the value at its
    # coordinates. Slots that are no entries get zero.
    like: Access | None = None
    prunes: bool = False  # entries that a mask's condition rules out are dropped, not left as zeros
    placement: Placement | None = None

    @cached_property
    def _hash(self) -> int:
        return hash((self.value, self.indices, self.dtype, self.format, self.like, self.placement))

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        return f"{Access('out', self.indices)} = {self.value}"
