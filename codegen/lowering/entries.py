"""The entries of an elementwise expression, one at a time, in the order of a schedule."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ust.formats.dtypes import BOOL
from ust.formats.storage import StorageType

from ..expression import Assignment, accesses
from ..kernel.algebra import cast
from ..kernel.builder import KernelBuilder
from ..kernel.nodes import TRUE, Expr
from ..schedule import Schedule
from .loops import Nest
from .operands import Coordinates, Operand


class Entry(NamedTuple):
    coordinates: Coordinates
    value: Expr
    kept: Expr  # false for fill that is to be dropped; a branch on it would be unpredictable


@dataclass(frozen=True)
class Stream:
    """The union of the operands' entries. `types` are in the order of the assignment's accesses."""

    assignment: Assignment
    types: tuple[StorageType, ...]
    schedule: Schedule
    drops_zeros: bool
    lists: bool = False  # duplicates are to stay apart

    @cached_property
    def keeps_every_slot(self) -> bool:
        first, *others = self.types
        return not (
            others
            or self.drops_zeros
            or first.format.is_coded
            or first.overhanging
            or (first.format.levels and first.format.levels[-1].elastic)
        )

    @cached_property
    def repeats(self) -> bool:
        """Whether two entries can belong in the same slot."""
        return not self.lists and not all(type.format.is_unique for type in self.types)

    def entries(self, builder: KernelBuilder) -> Iterator[Entry]:
        value, dtype = self.assignment.value, self.assignment.dtype
        operands = {
            each: Operand(builder, each, type) for each, type in zip(accesses(value), self.types)
        }
        nest = Nest(builder, self.schedule, operands[accesses(value)[0]], operands)
        for points in nest.walk(self.schedule.loops):
            for point in points:
                stored = builder.let("value", nest.at(point).value(value, dtype))
                kept = builder.let("kept", cast(stored, BOOL)) if self.drops_zeros else TRUE
                yield Entry(point.coordinates, stored, kept)
