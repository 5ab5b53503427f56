"""Putting the children of one parent in order, without comparing them.

Values gather in a dense array, and a tree of 64-bit words marks which coordinates are there. When
the parent changes, a walk over the set bits hands them on in order and leaves the workspace clear.

A conversion marks each coordinate about once, and for that this walk is a fifth faster than the
lists of `marks.py`, which pay off when many terms meet at each.
"""

from collections.abc import Callable, Iterator

from ust.formats.dtypes import INT64

from ..kernel.algebra import cast, load
from ..kernel.builder import parameter
from ..kernel.nodes import FALSE, ZERO, Buffer, Expr
from .entries import Entry
from .marks import WORD_BITS, set_bits
from .operands import Coordinates, Operand

NOWHERE = -(2**63)  # no coordinate is this

MARKS = Buffer("marks", INT64, writable=True)


def tier_starts(size: int, depth: int) -> list[int]:
    """Where each tier of words starts in `marks`, from the leaves up; then their length."""
    starts = [0]
    for tier in range(1, depth):
        starts.append(starts[-1] + (size >> WORD_BITS * tier) + 1)
    return starts


class Workspace:
    """Holds 64**depth coordinates of the output's last sparse level. The root word is a local."""

    def __init__(
        self,
        output: Operand,
        depth: int,
        place: Callable[[Coordinates], Expr],
        fills: bool,
        adds: bool,
    ) -> None:
        self.output, self.depth, self.place = output, depth, place
        self.fills, self.adds = fills, adds
        self.builder, tail = output.builder, output.format.tail
        *above, self.axis = output.axes[:tail]
        self.origin = output.bounds(tail - 1)[0]
        self.parent = {axis: self.builder.variable("parent", NOWHERE) for axis in above}
        self.root = self.builder.variable("root", 0)
        self.slots = Buffer("slots", output.val.dtype, writable=True)  # laid out like `val`

    def add(self, entry: Entry) -> None:
        builder = self.builder
        parent = {axis: builder.let("at", axis.at(entry.coordinates)) for axis in self.parent}
        with builder.when(sum((parent[axis].differs(self.parent[axis]) for axis in parent), FALSE)):
            self.flush()
            for axis, coordinate in parent.items():
                builder.assign(self.parent[axis], coordinate)
        child = builder.let("child", self.axis.at(entry.coordinates) - self.origin)
        for tier in range(self.depth):
            node = builder.let("node", child >> WORD_BITS * tier)
            bit = cast(entry.kept, INT64) << (node & 2**WORD_BITS - 1)
            if tier == self.depth - 1:
                builder.assign(self.root, self.root | bit)
            else:
                word = builder.let("word", parameter(f"tier{tier}") + (node >> WORD_BITS))
                builder.store(MARKS, word, load(MARKS, word) | bit)
        if self.fills:
            slot = builder.let("slot", self.output.value_index(child, entry.coordinates))
            total = load(self.slots, slot) + entry.value if self.adds else entry.value
            builder.store(self.slots, slot, total, entry.kept)

    def flush(self) -> None:
        builder, block = self.builder, self.output.block
        for child in self._marked(self.depth - 1, ZERO, self.root):
            position = self.place({**self.parent, self.axis: child + self.origin})
            for offset in builder.count("offset", 0, block if self.fills else 0):
                slot = builder.let("slot", child * block + offset)
                builder.store(self.output.val, position * block + offset, load(self.slots, slot))
                builder.store(self.slots, slot, 0)
        builder.assign(self.root, 0)

    def _marked(self, tier: int, node: Expr, word: Expr) -> Iterator[Expr]:
        """The coordinates marked under a node, in order."""
        builder = self.builder
        for bit in set_bits(builder, word):
            child = builder.let("child", (node << WORD_BITS) + bit)
            if tier == 0:
                yield child
                continue
            index = parameter(f"tier{tier - 1}") + child
            below = builder.let("word", load(MARKS, index))
            builder.store(MARKS, index, 0)
            yield from self._marked(tier - 1, child, below)
