"""Assignments that run as one kernel."""

from dataclasses import dataclass

from ust.codegen.expression import Assignment
from ust.formats.axes import Dimension


@dataclass(frozen=True)
class Fusion:
    """A thread takes one tile of some indices at a time, and runs every assignment on it in order.

    Every output has all the tiled indices. One that nothing outside reads lives in a workspace of
    one tile, near the core. With no tiles there is one assignment, which the planner divides.
    """

    assignments: tuple[Assignment, ...]
    tiles: tuple[tuple[Dimension, int], ...] = ()

    def __str__(self) -> str:
        tiles = ", ".join(f"{size} of {index}" for index, size in self.tiles)
        head = [f"for each tile of {tiles}:"] * bool(tiles)
        return "\n  ".join([*head, *map(str, self.assignments)])
