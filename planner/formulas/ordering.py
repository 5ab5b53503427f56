"""The order in which the factors of a sum are contracted.

A move contracts a group that one kernel can take: any two factors, a sparse one with dense ones, or
two sparse ones with the masks that lie within their indices. A beam search runs beside the obvious
order, left to right, so the result is never estimated to be worse than that.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from ust.formats.axes import Dimension

from .estimates import Extents, Sparsity, join_size, most_entries, skew_of, volume

Group = tuple[int, ...]  # of places in the list of factors, to whose end each result is added
_BEAM, _MOST_FOR_SUBSETS = 16, 6
# Nanoseconds for each point, roughly.
_BLAS, _IN_REGISTERS, _VECTOR, _SCALAR, _JOIN, _STORE = 0.01, 0.015, 0.05, 0.5, 2.0, 1.0
_CALL = 10_000


class Factor(NamedTuple):
    indices: frozenset[Dimension]
    sparsity: Sparsity | None = None  # whose indices may be fewer


class _State(NamedTuple):
    cost: float
    path: tuple[Group, ...]
    factors: tuple[Factor, ...]


def contraction_order(
    factors: Sequence[Factor], output: Collection[Dimension], extents: Extents
) -> tuple[Group, ...]:
    search, start = _Search(frozenset(output), extents), _State(0.0, (), tuple(factors))
    obvious = search.after(start, tuple(range(min(2, len(factors)))))
    while len(obvious.factors) > 1:
        obvious = search.after(obvious, (0, len(obvious.factors) - 1))
    best, beam = obvious, [start]
    width = max(1, _BEAM * 8 // max(len(factors), 8) ** 2 * 8)
    while beam:
        moved = (search.after(state, group) for state in beam for group in _groups(state.factors))
        hopeful = sorted((state for state in moved if state.cost < best.cost), key=_cost)
        best = min([best, *(state for state in hopeful if len(state.factors) == 1)], key=_cost)
        beam = [state for state in hopeful if len(state.factors) > 1][:width]
    return best.path


def _cost(state: _State) -> float:
    return state.cost


def _groups(factors: Sequence[Factor]) -> Iterator[Group]:
    places = range(len(factors))
    sparse = [n for n in places if factors[n].sparsity]
    dense = [n for n in places if n not in sparse]
    found: set[Group] = set(combinations(places, 2))
    for n in sparse:
        touching = [m for m in dense if factors[m].indices & factors[n].indices]
        sizes = range(2, len(dense) + 1) if len(dense) <= _MOST_FOR_SUBSETS else ()
        for others in [touching, *(each for size in sizes for each in combinations(dense, size))]:
            found.add(tuple(sorted([n, *others])))
    for pair in [*combinations(sparse, 2), *combinations(dense, 2)]:
        covered = factors[pair[0]].indices | factors[pair[1]].indices
        if pair[0] in sparse or covered in (factors[n].indices for n in pair):
            peers = places if pair[0] in sparse else dense
            found.add(tuple(n for n in peers if factors[n].indices <= covered))
    return (group for group in sorted(found) if len(group) > 1)


class _Search(NamedTuple):
    output: frozenset[Dimension]
    extents: Extents

    def after(self, state: _State, group: Group) -> _State:
        members = [state.factors[n] for n in group]
        rest = tuple(each for n, each in enumerate(state.factors) if n not in group)
        indices = frozenset().union(*(each.indices for each in members))
        kept = indices & self.output.union(*(each.indices for each in rest))
        patterns = [each.sparsity for each in members if each.sparsity]
        points = join_size(indices, [(each, each.skews) for each in patterns], self.extents)
        result = Factor(kept, self._sparsity(patterns, kept, points))
        stored = volume(kept, self.extents)
        if result.sparsity:
            stored = result.sparsity.entries * volume(
                kept - set(result.sparsity.skews), self.extents
            )
        work = self._work(members, patterns, indices, kept)
        cost = state.cost + work + stored * _STORE + _CALL
        return _State(cost, (*state.path, group), (*rest, result))

    def _work(
        self,
        members: list[Factor],
        patterns: list[Sparsity],
        indices: frozenset[Dimension],
        kept: frozenset[Dimension],
    ) -> float:
        if not patterns:
            blas = len(members) == 2 and kept != indices
            read = sum(volume(each.indices, self.extents) for each in members) * _VECTOR
            return read + volume(indices, self.extents) * (
                _BLAS if blas else _VECTOR * len(members)
            )
        spanned = set().union(*(each.skews for each in patterns))
        width = volume(indices - spanned, self.extents)
        if len(patterns) == 1:
            return patterns[0].entries * (_SCALAR + width * _IN_REGISTERS * (len(members) - 1))
        # Two operands lead the loops, and the rest are looked up.
        leading = (
            [(each, each.skews) for each in pair]
            for pair in combinations(patterns, 2)
            if {*pair[0].skews, *pair[1].skews} == spanned
        )
        points = min((join_size(spanned, pair, self.extents) for pair in leading), default=1e30)
        return (points * width + sum(each.entries for each in patterns)) * _JOIN

    def _sparsity(
        self, patterns: list[Sparsity], kept: frozenset[Dimension], points: float
    ) -> Sparsity | None:
        stored = (index for each in patterns for index in each.skews if index in kept)
        skews = {index: skew_of(index, patterns, all_meet=True) for index in stored}
        whole = any(kept.issuperset(each.skews) for each in patterns)
        if not skews or (len(skews) == 1 and len(patterns) == 1 and not whole):
            return None
        spanned = set().union(*(each.skews for each in patterns))
        entries = join_size(spanned, [(each, each.skews) for each in patterns], self.extents)
        return Sparsity(min(entries, points, most_entries(skews, self.extents)), skews)
