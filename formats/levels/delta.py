from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..devices import module_of
from ..dtypes import Array, narrowest_index_type
from .base import Builder, LevelView, Value
from .coded import Children, Coded, Cursor, Layout, Slot, check_length, offsets
from .compressed import check_offsets


@dataclass(frozen=True)
class Delta(Coded, name="delta"):
    """`crd` holds the gap before each entry. A gap too long for `bits` takes zeros as fillers.

    If `packed`, gaps share bytes, the first in the lowest bits.
    """

    bits: int = 8
    packed: bool = False
    fills = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.bits <= 31 or (self.packed and self.bits not in (1, 2, 4)):
            raise ValueError("a gap has 1 to 31 bits, or 1, 2 or 4 if it is packed")

    @property
    def _longest(self) -> int:
        return (1 << self.bits) - 1

    @property
    def _per_byte(self) -> int:
        return 8 // self.bits if self.packed else 1

    def cursor(self, code: Builder, view: LevelView, parent: Value, lanes: int) -> Cursor:
        previous = code.variable("previous", view.origin - 1)

        def visit(view: LevelView, position: Value) -> Slot:
            gap = view.crd[position // self._per_byte]
            if self.packed:
                gap = gap >> position % self._per_byte * self.bits & self._longest
            steps = code.let("steps", gap + 1)
            before = code.let("before", previous)
            coordinate = code.let("coordinate", before + code.running_sum(steps))
            code.assign(previous, previous + code.total(steps))
            return Slot(position, coordinate)

        return Cursor(view.pos[parent], view.pos[parent + 1], visit)

    def _gaps(
        self, code: Builder, view: LevelView, children: Children
    ) -> Iterator[tuple[Value, Value]]:
        previous = code.variable("previous", view.origin - 1)
        for child in code.count("child", children.start, children.stop):
            yield child, code.let("gap", children.coordinate(child) - previous - 1)
            code.assign(previous, children.coordinate(child))

    def size(self, code: Builder, view: LevelView, children: Children) -> Value:
        size = code.variable("size", 0)
        for _, gap in self._gaps(code, view, children):
            code.assign(size, size + (gap >> self.bits) + 1)
        return size

    def arrange(self, view: LevelView, sizes: Array) -> Layout:
        pos = offsets(sizes)
        positions = int(pos[-1])
        padded = -(-positions // self._per_byte) * self._per_byte
        gap_type = narrowest_index_type(0, self._longest + 1)
        fillers = module_of(pos).full(padded, self._longest, gap_type)
        fillers[positions:] = 0
        return Layout({"pos": pos, "crd": fillers}, pos[:-1], positions)

    def encode(
        self, code: Builder, view: LevelView, parent: Value, start: Value, children: Children
    ) -> Iterator[tuple[Value, Value]]:
        position = code.variable("position", start - 1)
        for child, gap in self._gaps(code, view, children):
            code.assign(position, position + (gap >> self.bits) + 1)
            view.crd[position] = gap & self._longest
            yield child, position

    def seal(self, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        gaps = arrays["crd"].reshape(-1, self._per_byte)
        crd = gaps[:, 0].copy() if self.packed else arrays["crd"]
        for n in range(1, self._per_byte):
            crd |= gaps[:, n] << n * self.bits
        return {**arrays, "crd": crd}

    def count(self, view: LevelView, parents: int) -> int:
        positions = check_offsets(view.pos, parents)
        needed, largest = -(-positions // self._per_byte), 255 if self.packed else self._longest
        check_length("crd", view.crd, needed)
        gaps = view.crd[:needed]
        if needed and not 0 <= int(gaps.min()) <= int(gaps.max()) <= largest:
            raise ValueError(f"each element of crd must be from 0 to {largest}")
        return positions
