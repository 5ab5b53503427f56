from collections.abc import Mapping

from ..dtypes import Array
from .base import Builder, Level, LevelView, Value


class Compressed(Level, name="compressed"):
    """The coordinates under parent `p` are `crd[pos[p]:pos[p + 1]]`."""

    arrays = ("pos", "crd")
    cuts = True

    def first(self, view: LevelView, parent: Value) -> Value:
        return view.pos[parent]

    def coordinate(self, view: LevelView, position: Value) -> Value:
        return view.crd[position]

    def lengths(self, parents: int, positions: int) -> Mapping[str, int]:
        return {"pos": parents + 1, "crd": positions}

    def append(self, view: LevelView, position: Value, coordinate: Value) -> None:
        view.crd[position] = coordinate

    def close(self, view: LevelView, parent: Value, end: Value) -> None:
        view.pos[parent + 1] = end

    def finish(self, builder: Builder, view: LevelView, parents: Value) -> None:
        end = builder.variable("end", view.pos[0])
        for parent in builder.count("parent", 0, parents):
            builder.assign(end, end.max(view.pos[parent + 1]))
            view.pos[parent + 1] = end

    def cut(self, view: LevelView, start: int, stop: int) -> Mapping[str, Array]:
        pos = view.pos[start : stop + 1]
        return {"pos": pos - pos[0], "crd": view.crd[int(pos[0]) : int(pos[-1])]}

    def count(self, view: LevelView, parents: int) -> int:
        return check_offsets(view.pos, parents)


def check_offsets(pos: Array, parents: int) -> int:
    """The last of the offsets that bound each parent's positions."""
    if len(pos) != parents + 1:
        raise ValueError(f"pos has {len(pos)} elements, but {parents} parents need {parents + 1}")
    if pos[0] != 0:
        raise ValueError(f"pos must start at 0, not at {pos[0]}")
    falls = pos[1:] < pos[:-1]
    if falls.any():
        at = int(falls.argmax()) + 1
        raise ValueError(f"pos must not decrease, but pos[{at}] = {pos[at]} follows {pos[at - 1]}")
    return int(pos[-1])
