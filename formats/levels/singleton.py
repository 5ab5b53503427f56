from collections.abc import Mapping

from ..dtypes import Array
from .base import Level, LevelView, Value


class Singleton(Level, name="singleton"):
    """One coordinate for each parent `p`, at `crd[p]`."""

    arrays = ("crd",)
    branches = False
    cuts = True

    def first(self, view: LevelView, parent: Value) -> Value:
        return parent

    def coordinate(self, view: LevelView, position: Value) -> Value:
        return view.crd[position]

    def lengths(self, parents: int, positions: int) -> Mapping[str, int]:
        return {"crd": positions}

    def append(self, view: LevelView, position: Value, coordinate: Value) -> None:
        view.crd[position] = coordinate

    def cut(self, view: LevelView, start: int, stop: int) -> Mapping[str, Array]:
        return {"crd": view.crd[start:stop]}
