"""What loop nests cost, as polynomials in sizes, densities and tile sizes.

A cost is an array with an element for each `Part`. The same code computes it in whatever numbers
the sizes are given in: sympy's polynomials, one set of real sizes, or many sets side by side.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Protocol, TypeAlias

import numpy as np

from ust.formats.dtypes import Array

Cost: TypeAlias = Array
Number: TypeAlias = Any
TILE = 32  # the side of a tile, until it is chosen


class Part(IntEnum):
    PRODUCTS = 0  # multiply-adds of dense products, whose operands stay in registers
    LIBRARY = 1  # the same, in a library
    VECTOR = 2  # other operations on elements
    SCALAR = 3  # steps from one stored entry to the next
    MOVED = 4  # bytes read or written, wherever they are
    STREAMED = 5  # those that go to or from memory, in order
    GATHERED = 6  # bytes read at stored coordinates
    WORKSPACE = 7  # bytes that a tile keeps
    LAUNCHES = 8
    STALLS = 9  # nanoseconds that no polynomial gives, such as idle threads; zero for symbols


# Nanoseconds for one of each, on a few cores. They only rank plans for timing.
PRICES = np.array([0.008, 0.010, 0.010, 0.3, 0.004, 0.015, 0.003, 0.0, 1500.0, 1.0])
_OPERATIONS = dict.fromkeys(["divide", "reciprocal", "sqrt", "remainder", "floor_divide"], 5)
_OPERATIONS |= dict.fromkeys(["mask", "cast", "stored", "indicator", "and", "neg", "select"], 1)
_OPERATIONS |= dict.fromkeys(["add", "sub", "mul", "min", "max", "abs", "or", "xor", "sign"], 1)
_OPERATIONS |= dict.fromkeys(["lt", "le", "eq", "ne", "floor", "ceil", "trunc", "rint"], 1)
_TRANSCENDENTAL = 16


def operations(operator: str) -> int:
    return _OPERATIONS.get(operator, _TRANSCENDENTAL)


def nanoseconds(cost: Cost) -> Number:
    return PRICES @ cost


@dataclass(eq=False)
class Sizes:
    """For each domain, the side of a tile and the number of tiles, whose product is its size."""

    tiles: Mapping[str, Number]
    counts: Mapping[str, Number]
    densities: Mapping[str, Number]
    zero: Number = 0.0
    threads: int = 0  # if set, the tiles are the real ones, and so many threads share them
    _known: dict[Hashable, Cost] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        extents: Mapping[str, Number],
        densities: Mapping[str, Number],
        tiles: Mapping[str, Number] | None = None,
    ) -> "Sizes":
        extents = {domain: np.maximum(extent, 1.0) for domain, extent in extents.items()}
        sides = {k: np.minimum(v, (tiles or {}).get(k, TILE)) for k, v in extents.items()}
        counts = {domain: extents[domain] / side for domain, side in sides.items()}
        return cls(sides, counts, densities, 0.0 * sum([*sides.values(), *densities.values()]))

    def volume(self, domains: Iterable[str], operands: Iterable[str] = ()) -> Number:
        """The points of a space at which all of these sparse operands have an entry."""
        factors = [self.tiles[domain] * self.counts[domain] for domain in domains]
        return math.prod([*factors, *(self.densities[each] for each in operands)])

    @property
    def are_numbers(self) -> bool:
        return isinstance(self.zero, float | np.ndarray)

    def nothing(self) -> Cost:
        if self.are_numbers:
            return np.zeros((len(Part), *np.shape(self.zero)))
        return np.fromiter([self.zero] * len(Part), object)

    def total(self, pieces: Iterable["Costed"]) -> Cost:
        return sum((piece.cost(self) for piece in pieces), self.nothing())

    def cached(self, key: Hashable, compute: Callable[["Sizes"], Cost]) -> Cost:
        if key not in self._known:
            self._known[key] = compute(self)
        return self._known[key]


class Costed(Protocol):
    def cost(self, sizes: Sizes) -> Cost: ...


def leading(sources: Iterable[tuple[str, Collection[Hashable]]]) -> list[str]:
    """The sparse operands, given with their indices, that thin out a nest of loops.

    One whose indices are all settled by the others is only looked up, at every point that is left.
    """
    settled: set[Hashable] = set()
    names = []
    for name, indices in sources:
        if not settled.issuperset(indices):
            names.append(name)
            settled.update(indices)
    return names


def nest(
    sizes: Sizes,
    domains: Mapping[Any, str],
    sources: Sequence[tuple[str, Collection[Hashable]]],
    reads: Sequence[Collection[Hashable]],
    work: int,
    itemsize: int,
    sums: int,
) -> Cost:
    """Loops over indices in `domains`, along the entries of `sources`, reading dense arrays.

    Each point takes `work` operations, of which `sums` add to a reduction.
    """
    cost, thinning = sizes.nothing(), leading(sources)
    points = sizes.volume(domains.values(), thinning)
    if not sources:
        reused = sums * (len(reads) > 1 and all(len(read) < len(domains) for read in reads))
        cost[Part.PRODUCTS] += points * reused
        cost[Part.VECTOR] += points * (work - reused)
        return cost
    walked = {index for _, indices in sources for index in indices}
    along = [domain for index, domain in domains.items() if index in walked]
    cost[Part.SCALAR] += sizes.volume(along, thinning) * len(sources) ** 2
    cost[Part.VECTOR] += points * work
    outermost = next(iter(sources[0][1]))
    for read in reads:
        if any(index in walked and index != outermost for index in read):
            span = [domain for index, domain in domains.items() if index in walked or index in read]
            cost[Part.GATHERED] += sizes.volume(span, thinning) * itemsize
    return cost
