"""Assignments that run as one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ust.codegen.expression import ORIGIN, Access, Assignment, accesses, substitute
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


def without_unit_axes(fusions: Sequence[Fusion]) -> tuple[list[Fusion], dict[str, tuple[int, ...]]]:
    """The same with no `ORIGIN` in any output; and for each output, the axes that it has lost."""
    units: dict[str, tuple[int, ...]] = {}

    def squeezed(access: Access) -> Access:
        kept = (d for n, d in enumerate(access.indices) if n not in units.get(access.operand, ()))
        return replace(access, indices=tuple(kept))

    def rewritten(assignment: Assignment) -> Assignment:
        output, value = assignment.output, assignment.value
        units[output.operand] = tuple(n for n, d in enumerate(output.indices) if d == ORIGIN)
        value = substitute(value, {each: squeezed(each) for each in accesses(value)})
        return replace(assignment, output=squeezed(output), value=value)

    return [replace(f, assignments=tuple(map(rewritten, f.assignments))) for f in fusions], units
