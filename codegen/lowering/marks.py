"""A set of coordinates that is listed in order, without comparing them.

Each coordinate has a byte, each 64 of those a byte in the tier above, and so on up to one word in a
register, or to a tier that is short enough to sweep. Marking only stores, so that neighbouring
coordinates do not wait for each other.
"""

from collections.abc import Iterator

import numpy as np

from ust.formats.dtypes import INT64

from ..kernel.algebra import cast, lane_bits, lane_count, load, ramp
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import THREAD, ZERO, Buffer, Expr

WORD_BITS = 6
FAN = 2**WORD_BITS
_AT_ONCE = 4  # bits taken without asking whether that many are set, since a branch costs more
_FLAG, LISTED = np.dtype(np.uint8), np.dtype(np.uint32)
MOST_COORDINATES = 2**32 - FAN


def tiers_for(size: int, affordable: float) -> tuple[int, bool]:
    """How many tiers there are, and whether the last is swept: it is if it has so few words."""
    most = max(1, -(-(size - 1).bit_length() // WORD_BITS) - 1)
    short = [tiers for tiers in range(1, most + 1) if size >> WORD_BITS * tiers < affordable]
    return (short[0], True) if short else (most, False)


def tier_size(size: int, tier: int) -> int:
    """How many flags a tier has, and how long its list may get."""
    return (size >> WORD_BITS * tier) + FAN


def set_bits(builder: KernelBuilder, word: Expr) -> Iterator[Expr]:
    """A loop over the numbers of a word's bits, lowest first."""
    bits = builder.variable("bits", word)
    with builder.repeat_while(bits.differs(0)):
        lowest = builder.let("bit", builder.lowest_bit(bits))
        builder.assign(bits, bits & bits - 1)
        yield lowest


class Private:
    """A thread's own row of a buffer."""

    def __init__(self, builder: KernelBuilder, name: str, dtype: np.dtype) -> None:
        self.builder, self.buffer = builder, Buffer(name, dtype, writable=True)
        self.origin = builder.let(name, THREAD * parameter(f"{name}_stride"))

    def __getitem__(self, index: Expr) -> Expr:
        return self.builder.let(self.buffer.name, load(self.buffer, self.origin + index))

    def __setitem__(self, index: Expr, value: Expr | int) -> None:
        self.builder.store(self.buffer, self.origin + index, value)


class Marks:
    """Given how many coordinates there are, it is `swept` and keeps no word above its tiers."""

    def __init__(self, builder: KernelBuilder, tiers: int, swept: Expr | None) -> None:
        self.builder, self.swept = builder, swept
        self.flags = [Private(builder, f"flags{tier}", _FLAG) for tier in range(tiers)]
        self.lists = [Private(builder, f"list{tier}", LISTED) for tier in range(tiers)]
        self.root = builder.variable("root", 0)

    def add(self, coordinate: Expr) -> None:
        for tier, flags in enumerate(self.flags):
            flags[coordinate >> WORD_BITS * tier] = 1
        if self.swept is None:
            self.builder.assign(self.root, self.root | 1 << self._top_word(coordinate))

    def drain(self) -> Expr:
        """List the coordinates and clear their flags, once. Gives how many there are."""
        parents = self._top_words()
        for tier in reversed(range(len(self.flags))):
            count = self._drain_tier(tier, parents)
            parents = self._listed(tier, count)
        return count

    def _top_words(self) -> Iterator[Expr]:
        if self.swept is None:
            return set_bits(self.builder, self.root)
        return self.builder.count("word", 0, self._top_word(self.swept - 1) + 1)

    def _top_word(self, coordinate: Expr) -> Expr:
        return coordinate >> WORD_BITS * len(self.flags)

    def _listed(self, tier: int, count: Expr) -> Iterator[Expr]:
        for n in self.builder.count("n", ZERO, count):
            yield cast(self.lists[tier][n], INT64)

    def _drain_tier(self, tier: int, words: Iterator[Expr]) -> Expr:
        builder = self.builder
        count = builder.variable("count", 0)
        for word in words:
            first = builder.let("first", word << WORD_BITS)
            marked = builder.let("marked", self.flags[tier][ramp(first, FAN)].differs(0))
            self.flags[tier][ramp(first, FAN)] = 0
            self._list(self.lists[tier], count, first, lane_bits(marked))
            builder.assign(count, count + lane_count(marked))
        return builder.let("count", count)

    def __getitem__(self, n: Expr) -> Expr:
        return cast(self.lists[0][n], INT64)

    def _list(self, listed: Private, start: Expr, first: Expr, word: Expr) -> None:
        builder = self.builder
        bits, end = builder.variable("bits", word), builder.variable("end", start)
        with builder.repeat_while(bits.differs(0)):
            for n in range(_AT_ONCE):
                listed[end + n] = first + builder.lowest_bit(bits)
                builder.assign(bits, bits & bits - 1)
            builder.assign(end, end + _AT_ONCE)
