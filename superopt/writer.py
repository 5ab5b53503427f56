"""Terms back into index notation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ust.codegen import expression as notation
from ust.codegen.expression import Access, Apply, Expression, Literal, Reduce
from ust.formats.axes import Dimension

from .algebra import CAST, INDICATOR, RECIPROCAL, REDUCE, STORED, Cancelling, presence
from .egraph import LEAF, PRODUCT, SUM
from .forms import RESTRICT, Term
from .program import Program, indices_over


def slot_names(term: Term) -> tuple[Dimension, ...]:
    return indices_over(term.operation.domains[slot] for slot in term.operation.slots)


def access_of(term: Term, slots: Sequence[Dimension]) -> Access:
    return Access(f"t{term.number}", tuple(slots))


def pattern_of(term: Term, slots: Sequence[Dimension]) -> Access | None:
    if (pattern := term.operation.pattern) is None:
        return None
    names = dict(zip(term.operation.slots, slots))
    renamed = dict(zip(pattern.access.free, (names[index] for index in pattern.indices)))
    return notation.rename(pattern.access, renamed)  # type: ignore[return-value]


class Writer:
    """The expression of one step."""

    def __init__(
        self, kept: frozenset[Term], free: tuple[Dimension, ...], program: Program
    ) -> None:
        self.kept, self.taken, self.program = kept, free, program
        self.patterns: dict[Access, Access] = {}
        self.rewritten = False  # whether it has a sum that the program does not
        self._written: dict[object, Expression] = {}

    def write(self, term: Term, slots: tuple[Dimension, ...]) -> Expression:
        if (term, slots) not in self._written:
            kept = term in self.kept
            self._written[term, slots] = (self._read if kept else self._compute)(term, slots)
        return self._written[term, slots]

    def _read(self, term: Term, slots: tuple[Dimension, ...]) -> Access:
        access = access_of(term, slots)
        if pattern := pattern_of(term, slots):
            self.patterns[access] = pattern
        return access

    def _compute(self, term: Term, slots: tuple[Dimension, ...]) -> Expression:
        operation, node, outside = term.operation, term.operation.node, self.taken
        names = dict(zip(operation.slots, slots))
        if node.operator == LEAF:
            free = {index: names[slot] for slot, index in enumerate(node.detail.free)}
            leaf = notation.rename(node.detail, free)
            if isinstance(leaf, Access) and leaf.operand in self.program.sparse:
                self.patterns[leaf] = leaf
            return leaf
        # Reductions that lie side by side take the same names, and so can share their loops.
        order = sorted(node.bound, key=operation.domains.__getitem__)
        bound = indices_over((operation.domains[index] for index in order), outside)
        names.update(zip(order, bound))
        self.taken += bound
        operands = [
            self.write(each, tuple(names[index] for index in ref.indices))
            for each, ref in zip(term.operands.terms, node.operands)
        ]
        self.taken = outside
        sums = node.operator == SUM or (node.operator == PRODUCT and bool(bound))
        self.rewritten |= operation.is_guarded or (sums and bool(operation.rewrites - {RESTRICT}))
        if node.operator == REDUCE and len(operands) == 1:
            # The program skips nothing here, whatever gaps a rewrite has opened.
            gaps = presence(operands[0], {each.operand for each in self.patterns})
            operands += [_ONE] * bool(gaps)
        value = _WRITERS.get(node.operator, _applied)(term, operands)
        reducer = node.detail if node.operator == REDUCE else notation.SUM
        return Reduce(value, bound, reducer) if bound else value


def _applied(term: Term, operands: list[Expression]) -> Expression:
    return Apply(term.operation.node.operator, tuple(operands))


def _sum(term: Term, operands: list[Expression]) -> Expression:
    if term.operation.is_guarded:
        return Cancelling(tuple(operands))
    total, *rest = sorted(operands, key=lambda each: _negated(each) is not None)
    for each in rest:
        subtracted = _negated(each)
        total = Apply("sub", (total, subtracted)) if subtracted else Apply("add", (total, each))
    return total


def _negated(value: Expression) -> Expression | None:
    return value.operands[0] if isinstance(value, Apply) and value.operator == "neg" else None


def _product(term: Term, operands: list[Expression]) -> Expression:
    """The factors that vary least come first, divisors last, and masks around them all."""
    factors, divisors, conditions = [], [], list[Expression]()
    for each in _unmasked(sorted(operands, key=lambda each: len(each.free)), conditions):
        if isinstance(each, Apply) and each.operator == "divide" and each.operands[0] == _ONE:
            divisors.append(each.operands[1])
        elif each not in (_ONE, _MINUS_ONE):
            factors.append(each)
    value = notation.joined("divide", [notation.joined("mul", factors or [_ONE]), *divisors])
    value = Apply("neg", (value,)) if _MINUS_ONE in operands else value
    distinct = list(dict.fromkeys(conditions))
    return notation.masked(notation.joined("and", distinct), value) if distinct else value


def _unmasked(factors: list[Expression], conditions: list[Expression]) -> Iterator[Expression]:
    for each in factors:
        if isinstance(each, Apply) and each.operator == "mask":
            conditions.append(each.operands[0])
            yield each.operands[1]
        else:
            yield each


_ONE, _MINUS_ONE = Literal(1), Literal(-1)
_WRITERS: dict[str, Callable[[Term, list[Expression]], Expression]] = {
    SUM: _sum,
    PRODUCT: _product,
    RECIPROCAL: lambda _, operands: Apply("divide", (_ONE, *operands)),
    INDICATOR: lambda _, operands: notation.masked(operands[0], _ONE),
    STORED: lambda _, operands: notation.Stored(*operands),
    CAST: lambda term, operands: notation.Typed(operands[0], term.operation.node.detail),
    REDUCE: lambda _, operands: notation.masked(*operands[::-1]) if operands[1:] else operands[0],
}
