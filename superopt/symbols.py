"""Costs as sympy polynomials, and proofs that one is never above another."""

from functools import cached_property
from typing import Any

import sympy

from .costs import Cost, Part, Sizes
from .program import Program


class Symbols:
    def __init__(self, program: Program) -> None:
        self.program = program
        domains, sparse = program.domains, list(program.sparse)
        names = [f"{kind}_{domain}" for kind in ("tile", "tiles") for domain in domains]
        self.ring, *symbols = sympy.ring([*names, *(f"density_{x}" for x in sparse), "_"], sympy.ZZ)
        tiles, counts = symbols[: len(domains)], symbols[len(domains) :]
        self._first_density = 2 * len(domains)
        self.sizes = Sizes(
            dict(zip(domains, tiles)),
            dict(zip(domains, counts)),
            dict(zip(sparse, symbols[self._first_density :])),
            self.ring.zero,
        )
        self._proofs: dict[Any, bool] = {}

    def at_most(self, first: Cost, second: Cost) -> bool:
        """Whether `first` is no higher in any part, for all sizes. False if no proof is found."""
        for difference in second - first:
            if difference not in self._proofs:
                self._proofs[difference] = self._is_nonnegative(difference)
            if not self._proofs[difference]:
                return False
        return True

    def _is_nonnegative(self, polynomial: Any) -> bool:
        """With size = 1 + u and density = 1 / (1 + v), no negative coefficient is a proof."""
        if not polynomial:
            return True
        split, degrees = self._first_density, polynomial.degrees()
        cleared = {
            (*powers[:split], *(d - p for d, p in zip(degrees[split:], powers[split:]))): value
            for powers, value in polynomial.items()
        }
        # A common factor is positive, and would only multiply the terms.
        common = [min(column) for column in zip(*cleared)]
        polynomial = self.ring(
            {tuple(p - c for p, c in zip(powers, common)): v for powers, v in cleared.items()}
        )
        for symbol, degree in zip(self.ring.gens, polynomial.degrees()):
            if degree and min(polynomial.values()) < 0:
                polynomial = polynomial.compose(symbol, symbol + 1)
        return min(polynomial.values()) >= 0

    def readable(self, cost: Cost) -> dict[str, Any]:
        """The parts that are not zero, in extents and entry counts."""
        return {
            part.name.lower(): sympy.factor_terms(value.as_expr().xreplace(self._spellings))
            for part, value in zip(Part, cost)
            if value
        }

    @cached_property
    def _spellings(self) -> dict[Any, Any]:
        symbol, program = sympy.Symbol, self.program
        found = {symbol(f"tiles_{d}"): symbol(d) / symbol(f"tile_{d}") for d in program.domains}
        for name in program.sparse:
            slots = sympy.prod(symbol(domain) for domain in program.operands[name] if domain)
            found[symbol(f"density_{name}")] = symbol(f"nse_{name}") / slots
        return found
