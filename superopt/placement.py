"""From a form to steps: each term is computed in its users' registers, or is kept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ust.codegen.expression import Assignment
from ust.formats.axes import Dimension
from ust.formats.dtypes import BOOL, accumulator_type

from .algebra import INDICATOR
from .costs import Cost, Sizes
from .egraph import LEAF
from .forms import Form, Operation, Term
from .program import Program, Result
from .pruning import LIMITS, SHAPES, Pruner
from .steps import Step
from .writer import Writer, access_of, pattern_of, slot_names

_MOST_SUMS = 4  # side by side: each takes its share of the registers


@dataclass(frozen=True, eq=False)
class Placement:
    form: Form
    kept: frozenset[Term]  # those with a step of their own
    steps: tuple[Step, ...]  # producers first

    @property
    def pieces(self) -> Sequence[Step]:
        return self.steps

    @property
    def fits(self) -> bool:
        return all(step.is_one_nest for step in self.steps)

    def cost(self, sizes: Sizes) -> Cost:
        return sizes.total(self.steps)


class Placer:
    """`indices` are those that each result has in its term's slots."""

    def __init__(
        self, program: Program, indices: Sequence[tuple[Dimension, ...]], pruner: Pruner
    ) -> None:
        self.program, self.indices, self.pruner = program, indices, pruner
        self._steps: dict[object, Step] = {}

    def placements(self, form: Form, width: int) -> list[Placement]:
        """The best, and the one that inlines least, which a library can take a part in."""
        pruner, choices = self.pruner, _choices(form)
        # A guard's NaN must be stored to raise the alarm, before a comparison can swallow it.
        operands = (each for term in form.parts for each in term.operands.terms)
        guarded = {term for term in operands if term.operation.is_guarded}
        found = [apart := self._placement(form, frozenset([*choices, *guarded]))]
        for term in (each for each in choices if each not in guarded):
            grown = [self._placement(form, each.kept - {term}) for each in found]
            pruner.counts["placements"] += len(grown)
            grown = [
                each
                for each in grown
                if not pruner.prunes(SHAPES, not each.fits)
                and not pruner.prunes(LIMITS, _is_crowded(each))
            ]
            found = pruner.grown(grown + found, width, lambda x: x.fits and not _is_crowded(x))
        usable = [each for each in found if each.fits and not _is_crowded(each)]
        return list(dict.fromkeys([*usable, apart]))

    def _placement(self, form: Form, kept: frozenset[Term]) -> Placement:
        results = zip(form.terms, self.program.results, self.indices)
        steps = [self._step(term, kept - {term}) for term in _in_order(form) if term in kept]
        # A value that is not finite sends the call back to the program as written, if it could
        # come of a rewrite, or of a zero that was stored for an absent entry.
        watch = bool(form.rewrites) or self.program.has_gaps
        steps += [self._step(term, kept, result, names, watch) for term, result, names in results]
        return Placement(form, kept, tuple(steps))

    def _step(
        self,
        term: Term,
        kept: frozenset[Term],
        result: Result | None = None,
        indices: tuple[Dimension, ...] = (),
        watch: bool = False,
    ) -> Step:
        key = term, frozenset(_frontier(term, kept)), result, watch
        if key not in self._steps:
            operation = term.operation
            slots = indices if result else slot_names(term)
            output = result.output if result else access_of(term, slots)
            writer = Writer(kept, output.free, self.program)
            value, dtype = writer.write(term, slots), operation.node.dtype
            pattern = result.pattern if result else pattern_of(term, slots)
            watch |= writer.rewritten
            assignment = Assignment(output, value, accumulator_type(dtype), watch, pattern)
            stored_as = result.dtype if result else dtype
            self._steps[key] = Step(assignment, stored_as, writer.patterns)
        return self._steps[key]


def _is_crowded(placement: Placement) -> bool:
    return any(len(step.reductions) > _MOST_SUMS for step in placement.steps)


def _in_order(form: Form) -> list[Term]:
    """Depth first, which keeps a producer near its consumer."""
    order: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in order:
            for operand in term.operands.terms:
                visit(operand)
            order[term] = None

    for term in form.terms:
        visit(term)
    return list(order)


def _frontier(term: Term, kept: frozenset[Term]) -> set[Term]:
    """The kept terms that an expression for `term` reads."""
    found, seen, waiting = set(), set(), [term]
    while waiting:
        if (each := waiting.pop()) in kept:
            found.add(each)
        elif each not in seen:
            seen.add(each)
            waiting += each.operands.terms
    return found


def _choices(form: Form) -> list[Term]:
    """The terms that it may pay to keep: reductions, and what would be computed more than once."""
    order, uses = _in_order(form), Counter(form.terms)
    for user in order:
        for term in dict.fromkeys(user.operands.terms):
            uses[term] += 1 + (len(term.operation.slots) < len(user.operation.domains))
    return [term for term in order if _may_be_kept(term.operation, uses[term] > 1)]


def _may_be_kept(operation: Operation, is_repeated: bool) -> bool:
    node = operation.node
    is_value = node.operator not in (LEAF, INDICATOR) and node.dtype != BOOL
    return bool(node.bound or (is_repeated and is_value and operation.slots))
