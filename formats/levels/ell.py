"""Levels that store the n-th entries of neighbouring parents side by side, for a vector to take."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..axes import Axis
from ..devices import module_of
from ..dtypes import Array, narrowest_index_type
from .base import Builder, LevelView, Value
from .coded import Children, Coded, Cursor, Layout, Slot, check_length, narrow, offsets
from .compressed import check_offsets


class _Interleaved(Coded):
    """Slots past a parent's `length` are padding: no entries, whatever they hold."""

    def check_place(self, axis: Axis, above: Axis | None, last: bool) -> None:
        if not last:
            raise ValueError(f"only dense levels may follow {self.name}")

    def _apart(self, view: LevelView) -> Value:
        """The distance between a parent's entries."""
        raise NotImplementedError

    def _walk(
        self, view: LevelView, first: Value, start: Value, stop: Value, length: Value = None
    ) -> Cursor:
        apart = self._apart(view)

        def visit(view: LevelView, slot: Value) -> Slot:
            position = first + slot * apart
            return Slot(position, view.crd[position], length is None or slot < length)

        return Cursor(start, stop, visit)

    def encode(
        self, code: Builder, view: LevelView, parent: Value, start: Value, children: Children
    ) -> Iterator[tuple[Value, Value]]:
        for child in code.count("child", children.start, children.stop):
            position = start + (child - children.start) * self._apart(view)
            view.crd[position] = children.coordinate(child)
            yield child, position


class Ell(_Interleaved, name="ell"):
    """Slot `s` of parent `p` is at `s * parents + p`. `pos` is 0 and the number of slots in all."""

    arrays = ("pos", "crd", "length")

    @property
    def interleaves(self) -> tuple[int, int]:
        return 8, 1

    def _apart(self, view: LevelView) -> Value:
        return view.parents

    def first(self, view: LevelView, parent: Value) -> Value:
        return parent * (len(view.crd) // max(len(view.length), 1))

    def cursor(self, code: Builder, view: LevelView, parent: Value, lanes: int) -> Cursor:
        return self._walk(view, parent, 0, view.length[parent])

    def across(self, code: Builder, view: LevelView, places: Value) -> tuple[Value, list[Cursor]]:
        width = code.let("width", view.pos[1] // view.parents)
        return places, [self._walk(view, places, 0, width, view.length[places])]

    def least_positions(self, sizes: Array) -> int:
        return int(sizes.max()) * len(sizes) if len(sizes) else 0

    def arrange(self, view: LevelView, sizes: Array) -> Layout:
        module, width = module_of(sizes), int(sizes.max()) if len(sizes) else 0
        positions = width * len(sizes)
        arrays = {
            "pos": offsets(module.full(1, positions)),
            "crd": module.zeros(positions, narrow(view)),
            "length": sizes.astype(narrowest_index_type(0, width + 1)),
        }
        return Layout(arrays, module.arange(len(sizes)), positions)

    def count(self, view: LevelView, parents: int) -> int:
        positions = check_offsets(view.pos, 1)
        check_length("crd", view.crd, positions)
        check_length("length", view.length, parents)
        lengths = view.length[:parents]
        if parents and not 0 <= int(lengths.min()) <= int(lengths.max()) <= positions // parents:
            raise ValueError(f"each length must be from 0 to the width, {positions // parents}")
        return positions


@dataclass(frozen=True)
class Sliced(_Interleaved, name="sliced"):
    """ELL for each slice of `height` parents, with each `window` of parents sorted longest first.

    `order` gives the parent at each place and `place` the reverse, both from the window's start.
    `length` is by place, and `pos` by slice.
    """

    height: int = 8
    window: int = 512
    arrays = ("pos", "crd", "length", "order", "place")

    def __post_init__(self) -> None:
        super().__post_init__()
        windows = range(self.height, 2**16 + 1, self.height or 1)
        if self.height not in (2, 4, 8, 16, 32) or self.window not in windows:
            raise ValueError(
                "a slice's height is 2, 4, 8, 16 or 32, and divides a window of at most 65536"
            )

    @property
    def interleaves(self) -> tuple[int, int]:
        return self.height, self.window

    def _apart(self, view: LevelView) -> Value:
        return self.height

    def first(self, view: LevelView, parent: Value) -> Value:
        return view.pos[(parent + self.height - 1) // self.height]

    def cursor(self, code: Builder, view: LevelView, parent: Value, lanes: int) -> Cursor:
        place = code.let("place", parent // self.window * self.window + view.place[parent])
        first = view.pos[place // self.height] + place % self.height
        return self._walk(view, code.let("first", first), 0, view.length[place])

    def across(self, code: Builder, view: LevelView, places: Value) -> tuple[Value, list[Cursor]]:
        top = places.base
        first = places + code.let("first", view.pos[top // self.height] - top)
        shortest, longest = view.length[top + self.height - 1], view.length[top]
        parents = code.let("parents", view.order[places] + top // self.window * self.window)
        ragged = self._walk(view, first, shortest, longest, view.length[places])
        return parents, [self._walk(view, first, 0, shortest), ragged]

    def arrange(self, view: LevelView, sizes: Array) -> Layout:
        module, parents, height, window = module_of(sizes), len(sizes), self.height, self.window
        shortfall = module.ones(-(-parents // window) * window, "int64")
        shortfall[:parents] = -sizes
        order = shortfall.reshape(-1, window).argsort(axis=1, kind="stable").ravel()[:parents]
        places = module.arange(parents)
        at = order + places // window * window
        length, place = module.zeros(-(-parents // height) * height, "int64"), module.empty_like(at)
        length[:parents], place[at] = sizes[at], places
        pos, within = offsets(length[::height] * height), narrowest_index_type(0, window)
        positions, longest = int(pos[-1]), int(length.max()) if parents else 0
        arrays = {
            "pos": pos,
            "crd": module.zeros(positions, narrow(view)),
            "length": length.astype(narrowest_index_type(0, longest + 1)),
            "order": order.astype(within),
            "place": (place % window).astype(within),
        }
        return Layout(arrays, pos[place // height] + place % height, positions)

    def count(self, view: LevelView, parents: int) -> int:
        slices = -(-parents // self.height)
        positions = check_offsets(view.pos, slices)
        check_length("crd", view.crd, positions)
        self._check_lengths(view, parents, slices)
        self._check_permutations(view, parents)
        return positions

    def _check_lengths(self, view: LevelView, parents: int, slices: int) -> None:
        check_length("length", view.length, slices * self.height)
        lengths = view.length[: slices * self.height].astype("int64").reshape(-1, self.height)
        room = (view.pos[1:] - view.pos[:-1]).astype("int64") // self.height
        falls = (lengths[:, 1:] <= lengths[:, :-1]).all() and (lengths[:, -1] >= 0).all()
        if not falls or (lengths[:, 0] > room).any() or lengths.ravel()[parents:].any():
            raise ValueError("in each slice, lengths must fit its slots and not increase")

    def _check_permutations(self, view: LevelView, parents: int) -> None:
        check_length("order", view.order, parents)
        check_length("place", view.place, parents)
        everyone = module_of(view.pos).arange(parents)
        top = everyone // self.window * self.window
        at = top + view.place[:parents].astype("int64")
        in_window = (top <= at) & (at < top + self.window) & (at < parents)
        if not in_window.all() or (view.order[at] != everyone - top).any():
            raise ValueError("order and place must be inverse permutations of each window")
