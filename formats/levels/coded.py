"""Levels that store a compressed level's segments in some code of their own.

Conversion builds the compressed level, and then encodes it a parent at a time: `size` says how many
slots a parent needs, `arrange` allocates, and `encode` writes. Iteration goes through a `Cursor`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar, NamedTuple

from ..devices import module_of
from ..dtypes import Array, DType, narrowest_index_type
from .base import Builder, Level, LevelView, Value
from .compressed import check_offsets


class Children(NamedTuple):
    """A parent's entries, in order: `coordinate(child)` for each child from `start` to `stop`."""

    start: Value
    stop: Value
    coordinate: Callable[[Value], Value]


class Slot(NamedTuple):
    position: Value
    coordinate: Value
    valid: Value = True  # false where there is no entry


class Cursor(NamedTuple):
    """`visit(view, counter)` is called for the counters in order, one or a vector at a time."""

    start: Value
    stop: Value
    visit: Callable[[LevelView, Value], Slot]


class Layout(NamedTuple):
    arrays: Mapping[str, Array]  # all of the level's, ready for `encode`
    starts: Array  # each parent's first position
    positions: int


class Coded(Level):
    """By default, `pos` bounds each parent's positions, and `crd` has an element for each."""

    arrays: ClassVar[tuple[str, ...]] = ("pos", "crd")
    coded = True

    # Iteration

    def first(self, view: LevelView, parent: Value) -> Value:
        """About how many positions come before a parent's. It is used only to balance work."""
        return view.pos[parent]

    def cursor(self, code: Builder, view: LevelView, parent: Value, lanes: int) -> Cursor:
        """A walk over one parent's entries, in steps of at most `lanes`."""
        raise NotImplementedError

    def across(self, code: Builder, view: LevelView, places: Value) -> tuple[Value, list[Cursor]]:
        """If it `interleaves`: the parents at a vector of places, and walks over them together."""
        raise NotImplementedError

    # Assembly

    def size(self, code: Builder, view: LevelView, children: Children) -> Value:
        """How many positions the children take, or -1 if the level cannot hold them."""
        return children.stop - children.start

    def least_positions(self, sizes: Array) -> int:
        """At least how many positions `arrange` will make, so that too many are refused first."""
        return int(sizes.sum())

    def arrange(self, view: LevelView, sizes: Array) -> Layout:
        pos = offsets(sizes)
        positions = int(pos[-1])
        crd = module_of(pos).zeros(positions, narrow(view))
        return Layout({"pos": pos, "crd": crd}, pos[:-1], positions)

    def encode(
        self, code: Builder, view: LevelView, parent: Value, start: Value, children: Children
    ) -> Iterator[tuple[Value, Value]]:
        """Write the level's arrays for one parent. Yield each child with the position it gets."""
        raise NotImplementedError

    def seal(self, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        """A last step over whole arrays, once every parent is encoded."""
        return arrays

    # Validation

    def count(self, view: LevelView, parents: int) -> int:
        """The number of positions. Raise ValueError unless cursors stay inside them and the arrays.

        The coordinates that the cursors give are checked afterwards.
        """
        positions = check_offsets(view.pos, parents)
        check_length("crd", view.crd, positions)
        return positions


def offsets(sizes: Array) -> Array:
    """Running totals from 0, in 32 bits if they fit."""
    module = module_of(sizes)
    totals = module.zeros(len(sizes) + 1, "int64")
    totals[1:] = sizes.cumsum()
    return totals.astype(narrowest_index_type(0, int(totals[-1]) + 1, 32), copy=False)


def narrow(view: LevelView) -> DType:
    """The narrowest type for a level's coordinates."""
    return narrowest_index_type(view.origin, view.origin + view.size)


def check_length(name: str, array: Array, needed: int) -> None:
    if len(array) < needed:
        raise ValueError(f"{name} has {len(array)} elements, but the level needs {needed}")
