"""The entries of a tensor, one at a time, in the order of a schedule."""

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
    """The entries of the assignment's one operand."""

    assignment: Assignment
    type: StorageType
    schedule: Schedule
    drops_zeros: bool
    lists: bool = False  # duplicates are to stay apart

    @cached_property
    def keeps_every_slot(self) -> bool:
        format = self.type.format
        stretches = bool(format.levels) and format.levels[-1].elastic
        return not (self.drops_zeros or format.is_coded or self.type.overhanging or stretches)

    @cached_property
    def repeats(self) -> bool:
        """Whether two entries can belong in the same slot."""
        return not self.lists and not self.type.format.is_unique

    def entries(self, builder: KernelBuilder) -> Iterator[Entry]:
        (access,), dtype = accesses(self.assignment.value), self.assignment.dtype
        source = Operand(builder, access, self.type)
        nest = Nest(builder, self.schedule, source, {access: source})
        for points in nest.walk(self.schedule.loops):
            for point in points:
                stored = builder.let("value", nest.at(point).value(access, dtype))
                kept = builder.let("kept", cast(stored, BOOL)) if self.drops_zeros else TRUE
                yield Entry(point.coordinates, stored, kept)
