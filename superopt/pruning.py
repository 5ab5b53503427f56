"""Choosing which candidates to go on with, and counting the rest."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Protocol, TypeVar

import numpy as np

from .costs import Cost, Costed, Sizes, nanoseconds
from .program import Program
from .symbols import Symbols

EXPRESSIONS = "abstract expressions"  # the enumerator's term is part of nothing equal to the target
SHAPES = "shapes"  # the loops or the tiles of two operators do not line up
LIMITS = "hardware limits"  # too many sums for the registers, or too many bytes for cache or memory
DOMINANCE = "dominance"  # another candidate is proved no worse in any part, at any size
REGIMES = "regimes"  # enough others are better, at each of many sample sizes
PRUNINGS = frozenset([EXPRESSIONS, SHAPES, LIMITS, DOMINANCE, REGIMES])

_NEAR, _FAR = 48, 64  # sample sizes: about the example's, and anywhere
_EXAMPLE_WEIGHT = 24
_WORTH_A_PLACE = 0.05  # the least gain in log time, summed over the samples


class Assembled(Costed, Protocol):
    @property
    def pieces(self) -> Sequence[Costed]:
        """Whose costs add up to its own."""


Candidate = TypeVar("Candidate", bound=Assembled)


class Pruner:
    def __init__(
        self,
        program: Program,
        extents: Mapping[str, int],
        densities: Mapping[str, float],
        kinds: frozenset[str] = PRUNINGS,
        seconds: float = math.inf,
    ) -> None:
        self.kinds, self.symbols = kinds, Symbols(program)
        self.samples = _samples(extents, densities)
        self.counts: Counter[str] = Counter()
        self._started, self._seconds = perf_counter(), seconds
        self._weights = np.array([_EXAMPLE_WEIGHT] + [1.0] * (_NEAR + _FAR))

    def spent(self) -> float:
        """The share of the budget."""
        return (perf_counter() - self._started) / self._seconds

    def prunes(self, kind: str, condition: bool = True) -> bool:
        """Whether to drop a candidate for a reason of this kind, if `condition` gives one."""
        dropped = condition and kind in self.kinds
        self.counts[kind] += dropped
        return dropped

    def extend(self) -> None:
        """Leave time for the last selection, however late it is."""
        self._started = max(self._started, perf_counter() - 0.8 * self._seconds)

    def grown(
        self, candidates: list[Candidate], width: int, is_legal: Callable[[Candidate], bool]
    ) -> list[Candidate]:
        """A selection. What is not legal has no cost to go by, and stays unless it was pruned."""
        illegal = [each for each in candidates if not is_legal(each)] if self.spent() < 1 else []
        return self.select(list(filter(is_legal, candidates)), width) + illegal

    def select(self, candidates: Sequence[Candidate], width: int) -> list[Candidate]:
        """Those worth going on with, the most useful first. Earlier ones win ties."""
        if len(candidates) < 2 or not (self.kinds & {DOMINANCE, REGIMES} or self.spent() > 1):
            return list(candidates)
        # Out of time, every stage still has to finish, and does so greedily.
        late = self.spent() > 1
        width = 1 if late else width if REGIMES in self.kinds else len(candidates)
        costs = np.array([each.cost(self.samples) for each in candidates])
        times = np.log(nanoseconds(costs) + 1)
        waiting, best = np.arange(len(candidates)), None
        kept: list[int] = []
        while len(waiting) and len(kept) < width and not (kept and self.spent() > 1):
            # Each newcomer serves best the sizes that the others serve worst. Once all are
            # served, the same begins again for the runners-up.
            gains = np.zeros(1) if best is None else np.maximum(best - times[waiting], 0)
            if best is not None and (gains := gains @ self._weights).max() > _WORTH_A_PLACE:
                chosen = waiting[gains.round(9).argmax()]
                best = np.minimum(best, times[chosen])
            else:
                chosen = waiting[(times[waiting] @ self._weights).round(9).argmin()]
                best = times[chosen]
            waiting = waiting[waiting != chosen]
            if not self.prunes(DOMINANCE, self._is_dominated(chosen, kept, candidates, costs)):
                kept.append(chosen)
        self.counts[REGIMES] += len(waiting)
        return [candidates[n] for n in kept]

    def _is_dominated(
        self, n: int, others: list[int], candidates: Sequence[Assembled], costs: Cost
    ) -> bool:
        if DOMINANCE not in self.kinds or not others:
            return False
        # The samples refute most claims, which keeps sympy out of the inner loop.
        plausible = (costs[others] <= costs[n] * (1 + 1e-9)).all(axis=(1, 2))
        return any(
            self._is_no_worse(candidates[x], candidates[n]) for x in np.array(others)[plausible]
        )

    def _is_no_worse(self, first: Assembled, second: Assembled) -> bool:
        """What the two have in common is left out of the proof."""
        ours, theirs, exact = Counter(first.pieces), Counter(second.pieces), self.symbols.sizes
        costs = (exact.total(own.elements()) for own in (ours - theirs, theirs - ours))
        return self.symbols.at_most(*costs)


def _samples(extents: Mapping[str, int], densities: Mapping[str, float]) -> Sizes:
    random = np.random.default_rng(0)

    def spread(example: float, low: float, high: float) -> Cost:
        near = example * 2 ** random.uniform(-3, 3, _NEAR)
        far = np.exp(random.uniform(math.log(low), math.log(high), _FAR))
        return np.array([example, *near, *far])

    sizes = Sizes.of(
        {domain: spread(extent, 1, 2**14) for domain, extent in sorted(extents.items())},
        {k: np.minimum(spread(v, 1e-4, 1), 1) for k, v in sorted(densities.items())},
    )
    sizes.zero = np.zeros(1 + _NEAR + _FAR)
    return sizes
