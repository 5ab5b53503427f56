"""Where a loop body stands in the iteration space."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ust.formats.levels import Cursor

from ..kernel.algebra import access_mask, load, select
from ..kernel.nodes import ONE, TRUE, ZERO, Expr, Packed
from .operands import Coordinates, Operand


class Span(NamedTuple):
    """The positions of a level that hold one coordinate: usually one, none if it is absent."""

    start: Expr
    length: Expr = ONE
    readable: bool = False  # whether `start` is a position even if the coordinate is absent


@dataclass(frozen=True)
class Point:
    """One copy of a loop body. Under a vector loop, coordinates and positions may be vectors."""

    coordinates: Coordinates = field(default_factory=dict)
    spans: Mapping[tuple[str, int], Span] = field(default_factory=dict)  # by pattern and level
    values: Mapping[str, Expr] = field(default_factory=dict)  # those that are loaded already
    mask: Expr = TRUE
    copies: tuple[int, ...] = ()  # which copy this is, in each enclosing loop
    cursors: Sequence[Cursor] = ()  # over the next level, if the lanes walk it together
    tabled: frozenset[tuple[str, int]] = frozenset()  # levels whose table holds this segment

    @property
    def turn(self) -> int:
        """Which copy this is in the innermost loop."""
        return self.copies[-1] if self.copies else 0

    @property
    def lanes(self) -> int:
        return max((each.type.lanes for each in self.coordinates.values()), default=1)

    def span(self, operand: Operand, k: int) -> Span:
        """The operand's place in level `k`. Raises KeyError if the loops so far leave it open."""
        if k < operand.format.head:
            return Span(ZERO)
        level = operand.format.levels[k]
        if not level.full:
            return self.spans[operand.pattern, k]
        parent, view = self.span(operand, k - 1), operand.view(k, self.coordinates)
        position = level.locate(view, parent.start, operand.axes[k].at(self.coordinates))
        # Position 0 stands in under an absent parent, since reading `first` there is always safe.
        start = operand.builder.let("position", select(parent.length > 0, position, 0))
        return Span(start, parent.length)

    def children(self, operand: Operand, k: int) -> tuple[Expr, Expr]:
        """The positions of level `k` to visit from here."""
        level, view = operand.format.levels[k], operand.view(k, self.coordinates)
        start, length, _ = self.span(operand, k - 1)
        return level.first(view, start), level.first(view, start + length)

    def holds(self, operand: Operand) -> Expr:
        """Whether the operand has an entry here, as far as the loops have come."""
        keys = ((operand.pattern, k) for k in reversed(range(operand.format.tail)))
        return next((self.spans[key].length > 0 for key in keys if key in self.spans), TRUE)

    def index(self, operand: Operand) -> Expr:
        """Of the operand's value here."""
        position = self.span(operand, operand.format.tail - 1).start
        return operand.value_index(position, self.coordinates)

    def value(self, operand: Operand) -> Expr:
        """The operand's value here, or zero where it is absent."""
        if operand.name in self.values:
            return self.values[operand.name]
        index, span = self.index(operand), self.span(operand, operand.format.tail - 1)
        active, present = access_mask(index, self.mask), span.length > 0
        if span.readable:
            value = select(present, load(operand.val, index, active), 0)
        elif isinstance(index, Packed) and span.length != ONE:  # packed to where it is present
            value = load(operand.val, index, index.mask)
        else:
            value = load(operand.val, index, active & present)
        return operand.builder.let(operand.name, value)
