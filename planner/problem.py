"""An assignment to an output whose slots are known, with the tensors that it is about."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ust.codegen.expression import Access, Apply, Assignment, nodes
from ust.codegen.lowering.operands import Typing
from ust.codegen.schedule import Schedule
from ust.formats.axes import Axis, Dimension, Remainder, Skew
from ust.formats.dtypes import DType
from ust.formats.inverse import invert
from ust.formats.storage import Storage, StorageType


class Hints(NamedTuple):
    """Choices of schedule that timing has settled, in place of the planner's rules."""

    masked_tail: bool | None = None  # of a row, against a vector
    tile: int | None = None  # the most vectors of a dense row that are summed at once
    streamed: bool = False  # other work pushes the values out of cache between calls

    def __str__(self) -> str:
        tail = {None: "", True: ", masked tails", False: ", scalar tails"}[self.masked_tail]
        return tail + (f", tiles of {self.tile} vectors" if self.tile else "")


NO_HINTS = Hints()

_FUNCTION_COST = 16
_CHEAP = "add sub mul min max and or lt le eq ne select neg abs"
_COSTS = {"mask": 0, "divide": 4, "sqrt": 4, "power": 64} | dict.fromkeys(_CHEAP.split(), 1)


@dataclass(frozen=True)
class Problem:
    """The loops follow the levels of the first sparse operand, the driver.

    Of the other operands, only the layout counts, unless they are sparse and have to be searched.
    """

    assignment: Assignment
    storages: Mapping[str, Storage]
    hints: Hints = NO_HINTS
    followers: tuple[tuple[str, str], ...] = ()  # operands that have another's slots, with that one
    tiles: Mapping[Dimension, int] = field(default_factory=dict)  # if it runs on one at a time

    @property
    def accesses(self) -> list[Access]:
        return self.assignment.accesses

    @cached_property
    def dense_accesses(self) -> list[Access]:
        return [each for each in self.accesses if self.storages[each.operand].format.is_strided]

    @cached_property
    def typing(self) -> Typing:
        output, pattern = self.assignment.output, self.assignment.pattern
        own = [(output.operand, pattern.operand)] if pattern else []
        followers = [each for each in self.followers if each[0] in self.types]
        return Typing(tuple(self.types.items()), (*followers, *own))

    @cached_property
    def widest_type(self) -> DType:
        """Of those that vary from lane to lane."""
        stored = (self.types[each.operand].val.dtype for each in self.accesses if each.indices)
        types = [self.assignment.dtype, *self.assignment.reductions.values(), *stored]
        return max(types, key=lambda dtype: dtype.itemsize)

    @cached_property
    def operations(self) -> int:
        """About how many instructions the whole expression takes."""
        applied = (node for node in nodes(self.assignment.value) if isinstance(node, Apply))
        return sum(_COSTS.get(node.operator, _FUNCTION_COST) for node in applied)

    @cached_property
    def types(self) -> dict[str, StorageType]:
        return {access.operand: self.storages[access.operand].type for access in self.accesses}

    @cached_property
    def extents(self) -> dict[Dimension, int]:
        """Within a tile."""
        whole = self._whole_extents
        return {index: min(whole[index], self.tiles.get(index, whole[index])) for index in whole}

    @cached_property
    def _whole_extents(self) -> dict[Dimension, int]:
        return {
            index: extent
            for access in self.accesses
            for index, extent in zip(access.indices, self.storages[access.operand].shape)
        }

    @cached_property
    def _leaders(self) -> list[Access]:
        others = [each.operand for each in self.dense_accesses] + [*dict(self.typing.followers)]
        return [each for each in self.accesses if each.operand not in others]

    @cached_property
    def driver(self) -> Access | None:
        return next(iter(self._leaders), None)

    @property
    def sought(self) -> list[Access]:
        return self._leaders[1:]

    @property
    def sparse(self) -> Storage:
        assert self.driver is not None
        return self.storages[self.driver.operand]

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """Those of the driver's levels."""
        return self.sparse.format.axes_over(self.driver.indices) if self.driver else ()

    @cached_property
    def intervals(self) -> dict[Axis, tuple[int, int]]:
        """Of every axis that a loop might bound."""
        derived = invert(self.driver.indices, self.axes).forms if self.driver else {}
        return {axis: axis.interval(self._whole_extents) for axis in [*self.extents, *derived]}

    def bounds(self, schedule: Schedule) -> dict[Axis, tuple[int, int]]:
        """The intervals, with those of the axes that only the schedule has."""
        looped = {loop.axis: loop.axis.interval(self._whole_extents) for loop in schedule.loops}
        return looped | self.intervals

    @cached_property
    def free(self) -> list[Dimension]:
        """The indices that the driver lacks."""
        return [
            index for index in self.extents if not self.driver or index not in self.driver.indices
        ]

    @cached_property
    def summed(self) -> list[Dimension]:
        return [index for index in self.extents if index not in self.assignment.output.indices]

    def is_output(self, axis: Axis) -> bool:
        return axis.dimensions <= set(self.assignment.output.indices)

    def stride(self, access: Access, index: Dimension) -> int:
        """In elements, along an index that is an axis of the operand's values."""
        storage = self.storages[access.operand]
        axes = storage.format.axes_over(access.indices)
        return storage.val.strides[axes.index(index) - len(axes)] // storage.val.itemsize

    def size(self, access: Access) -> float:
        """How many values the operand has, in an average tile."""
        tiled = (index for index in access.indices if index in self.tiles)
        share = math.prod(self.extents[d] / max(self._whole_extents[d], 1) for d in tiled)
        return self.storages[access.operand].val.size * share

    @cached_property
    def width(self) -> int:
        """How many elements each of the driver's values meets."""
        return math.prod(self.extents[index] for index in self.free)

    @cached_property
    def work(self) -> float:
        """Nanoseconds on one core, roughly."""
        moved = self.size(self.assignment.output) * self.assignment.dtype.itemsize / 32
        each = self.width * self.widest_type.itemsize * max(1, self.operations / 4)
        if self.driver is None:
            return moved + each / (128 if self.assignment.reductions else 32)
        return moved + self.size(self.driver) * (0.5 + 4 * len(self.sought) + each / 160)

    def segment_length(self, k: int) -> float:
        """How many children a position above level `k` has, on average."""
        return self.sparse.positions(k) / max(self.sparse.positions(k - 1), 1)

    def run_length(self, k: int) -> float:
        """How many neighbours in level `k` add to the same outputs, at least on average; else 0."""
        format, (low, high) = self.sparse.format, self.intervals[self.axes[k]]
        if not (format.groups(k) and k < format.sorted_levels and self.is_output(self.axes[k])):
            return 0
        above = self.run_length(k - 1) if k > format.run(k).start else self.segment_length(k)
        return above / max(high - low, 1)

    @cached_property
    def block_rows(self) -> Remainder | None:
        """The axis of the driver's dense blocks, if any, that runs along the output."""
        format = self.sparse.format
        if any(len(axis.dimensions) > 1 for axis in self.axes):
            return None
        for k, axis in enumerate(self.axes[format.tail :], format.tail):
            if not isinstance(axis, Remainder) or not isinstance(axis.whole, Dimension):
                continue
            is_block = axis.whole // axis.divisor in self.axes[: format.tail]
            if is_block and self.is_output(axis) and not format.stretches(k):
                return axis
        return None

    @cached_property
    def diagonal(self) -> Skew | None:
        """The driver's axis of diagonals, if its last level is one of that axis's terms."""
        format, skews = self.sparse.format, [axis for axis in self.axes if len(axis.dimensions) > 1]
        if len(skews) != 1 or not isinstance(skew := skews[0], Skew) or not format.levels[-1].full:
            return None
        others = [axis for axis in self.axes if axis != skew and axis.dimensions & skew.dimensions]
        plain = {skew.left, skew.right} == skew.dimensions
        return (
            skew if plain and others == [self.axes[-1]] and others[0] in skew.dimensions else None
        )

    def length(self, axis: Axis) -> int:
        low, high = self.intervals[axis]
        return high - low

    def reuse(self, access: Access) -> float:
        """How many terms each element of a dense array takes part in, on average."""
        entries = self.size(self.driver) if self.driver else 1
        return entries * self.width / max(self.size(access), 1)

    @cached_property
    def interleaving(self) -> tuple[int, int] | None:
        """That of a matrix's last level, if its lanes can be rows of the output."""
        levels = self.sparse.format.levels
        is_plain = all(isinstance(axis, Dimension) for axis in self.axes)
        if not (is_plain and len(levels) == 2 and levels[0].full):
            return None
        by_rows = self.is_output(self.axes[0]) and not self.is_output(self.axes[1])
        return levels[1].interleaves if by_rows else None
