from collections.abc import Iterator
from dataclasses import dataclass

from ..axes import Axis, Remainder
from ..devices import module_of
from ..dtypes import Array
from .base import Builder, LevelView, Value
from .coded import Children, Coded, Cursor, Layout, Slot, check_length, narrow


@dataclass(frozen=True)
class Structured(Coded, name="structured"):
    """`n` slots for each parent. A short group has zeros at its lowest unused coordinates."""

    n: int = 2
    arrays = ("crd",)
    fills = lockstep = True

    def check_place(self, axis: Axis, above: Axis | None, last: bool) -> None:
        if not isinstance(axis, Remainder) or not 1 <= self.n <= axis.divisor:
            raise ValueError(
                f"structured({self.n}) needs an axis such as `j % m`, with 1 <= n <= m"
            )

    def first(self, view: LevelView, parent: Value) -> Value:
        return parent * self.n

    def cursor(self, code: Builder, view: LevelView, parent: Value, lanes: int) -> Cursor:
        def visit(view: LevelView, slot: Value) -> Slot:
            position = parent * self.n + slot
            return Slot(position, view.crd[position])

        return Cursor(0, self.n, visit)

    def size(self, code: Builder, view: LevelView, children: Children) -> Value:
        return code.select(children.stop - children.start <= self.n, self.n, -1)

    def arrange(self, view: LevelView, sizes: Array) -> Layout:
        module, positions = module_of(sizes), len(sizes) * self.n
        crd = module.zeros(positions, narrow(view))
        return Layout({"crd": crd}, module.arange(0, positions, self.n), positions)

    def encode(
        self, code: Builder, view: LevelView, parent: Value, start: Value, children: Children
    ) -> Iterator[tuple[Value, Value]]:
        position, unused = code.variable("position", start), code.variable("unused", 0)

        def fill(stop: Value, below: Value) -> None:
            with code.repeat_while((position < stop) & (unused < below)):
                view.crd[position] = unused
                code.assign(position, position + 1)
                code.assign(unused, unused + 1)

        for child in code.count("child", children.start, children.stop):
            coordinate = children.coordinate(child)
            fill(start + self.n - (children.stop - child), coordinate)
            view.crd[position] = coordinate
            yield child, position
            code.assign(position, position + 1)
            code.assign(unused, coordinate + 1)
        fill(start + self.n, view.size)

    def count(self, view: LevelView, parents: int) -> int:
        check_length("crd", view.crd, parents * self.n)
        return parents * self.n
