"""From a form to assignments: each term is computed in its users' registers, or in a step of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ust.codegen import expression as notation
from ust.codegen.expression import Access, Apply, Assignment, Expression, Literal, Reduce
from ust.codegen.support import support
from ust.formats.axes import Dimension
from ust.formats.dtypes import BOOL, DType, accumulator_type

from . import costs
from .algebra import CAST, INDICATOR, RECIPROCAL, REDUCE, STORED, Cancelling
from .costs import Cost, Part, Sizes
from .egraph import LEAF, PRODUCT, SUM
from .forms import RESTRICT, Form, Term
from .program import Program, Result, domain_of, indices_over
from .pruning import LIMITS, SHAPES, Pruner

_LANES = 12  # elements that a vector does in the time of one scalar
_MOST_SUMS = 4  # side by side: each takes its share of the registers


@dataclass(frozen=True, eq=False)
class Step:
    assignment: Assignment
    stored_as: DType
    # The pattern that each sparse input follows, in the indices that it is read with.
    patterns: Mapping[Access, Access]

    @property
    def name(self) -> str:
        return self.assignment.output.operand

    @cached_property
    def reads(self) -> list[Access]:
        return [each for each in notation.accesses(self.assignment.value) if each.free]

    @cached_property
    def reductions(self) -> list[Reduce]:
        """Nested ones too."""
        return [node for node in notation.nodes(self.assignment.value) if isinstance(node, Reduce)]

    @cached_property
    def inputs(self) -> frozenset[str]:
        return frozenset(each.operand for each in notation.accesses(self.assignment.value))

    @cached_property
    def is_one_nest(self) -> bool:
        reductions = self.reductions
        inner = (node for each in reductions for node in notation.nodes(each.value))
        loops = {(frozenset(each.indices), self._sources(each.value)) for each in reductions}
        return len(loops) < 2 and not any(isinstance(node, Reduce) for node in inner)

    @cached_property
    def follows_a_pattern(self) -> bool:
        terms = [each.value for each in self.reductions]
        return bool(self.assignment.pattern or (terms and self._sources(terms[0])))

    @cached_property
    def is_dense_product(self) -> bool:
        """Whether a library's matrix product could do it."""
        match self.assignment:
            case Assignment(_, Reduce(Apply("mul", (Access() as a, Access() as b))) as product):
                plain = product.reducer == notation.SUM and self.assignment.dtype.kind in "fc"
                sides = set(a.free) - set(b.free) and set(b.free) - set(a.free)
                return plain and bool(sides) and not (self.patterns or self.assignment.pattern)
        return False

    def _sources(self, value: Expression) -> tuple[Access, ...]:
        """The patterns that loops over `value` follow."""
        alternatives = support(value, {each.operand for each in self.patterns})
        common = frozenset.intersection(*alternatives)
        found = [self.patterns[each] for each in self.reads if each in common]
        return tuple(dict.fromkeys(filter(None, [self.assignment.pattern, *found])))

    def renamed(
        self, indices: Mapping[Dimension, Dimension], operands: Mapping[str, str] | None = None
    ) -> Step:
        names, assignment = operands or {}, self.assignment

        def changed(node: Expression) -> Expression:
            is_renamed = isinstance(node, Access) and node.operand in names
            return replace(node, operand=names[node.operand]) if is_renamed else node  # type: ignore[type-var, attr-defined]

        def new(part: Expression) -> Access:
            return notation.transform(notation.rename(part, indices), changed)  # type: ignore[return-value]

        pattern = assignment.pattern and new(assignment.pattern)
        return Step(
            replace(
                assignment,
                output=new(assignment.output),
                value=new(assignment.value),
                pattern=pattern,
            ),
            self.stored_as,
            {new(access): new(each) for access, each in self.patterns.items()},
        )

    def nbytes(self, access: Access, sizes: Sizes, tiled: Sequence[Dimension] = ()) -> costs.Number:
        """Of an input or the output; or of one tile of it."""
        is_output = access == self.assignment.output
        pattern = self.assignment.pattern if is_output else self.patterns.get(access)
        whole = [domain_of(index) for index in access.free if index not in tiled]
        size = sizes.volume(whole, [pattern.operand] if pattern else [])
        for index in set(access.free).intersection(tiled):
            size = size * sizes.tiles[domain_of(index)]
        return size * self.assignment.dtype.itemsize

    def cost(self, sizes: Sizes) -> Cost:
        """If all that it reads and writes is in cache."""
        return sizes.cached(self, self._cost)

    def _cost(self, sizes: Sizes) -> Cost:
        output, value, reductions = (
            self.assignment.output,
            self.assignment.value,
            self.reductions,
        )
        results = {each: Access("", output.free) for each in reductions}
        cost = self._nest(sizes, output.free, [notation.substitute(value, results)], False)  # type: ignore[arg-type]
        if reductions:
            indices = (*output.free, *reductions[0].indices)
            cost = cost + self._nest(sizes, indices, [each.value for each in reductions], True)
        for access in (*self.reads, output):
            cost[Part.MOVED] += self.nbytes(access, sizes)
        cost[Part.LAUNCHES] += 1
        return cost

    def _nest(
        self, sizes: Sizes, indices: Sequence[Dimension], values: list[Expression], reduces: bool
    ) -> Cost:
        parts = list(dict.fromkeys(node for value in values for node in notation.nodes(value)))
        work = sum(map(_operations, parts))
        if reduces:  # a product and its addition are one operation
            work += sum(not (isinstance(x, Apply) and x.operator == "mul") for x in values)
        sources = self._sources(values[0]) if reduces else filter(None, [self.assignment.pattern])
        followed = [(each.operand, each.free) for each in sources]
        sparse = {self.patterns[each] for each in parts if each in self.patterns}  # type: ignore[index]
        reads = [
            x.free for x in parts if isinstance(x, Access) and x.free and x not in self.patterns
        ]
        domains = {index: domain_of(index) for index in indices}
        itemsize = self.assignment.dtype.itemsize
        cost = costs.nest(sizes, domains, followed, reads, work, itemsize, reduces * len(values))
        walked = {index for _, indices in followed for index in indices}
        if followed and len(walked) < len(indices):
            # The lanes run along a dense index, so what varies only with the entry is scalar.
            scalar = sum(_operations(each) for each in parts if walked.issuperset(each.free))
            thinning = costs.leading(followed)
            cost[Part.VECTOR] -= sizes.volume(domains.values(), thinning) * scalar
            cost[Part.VECTOR] += sizes.volume(map(domain_of, walked), thinning) * (_LANES * scalar)
        if sparse and not followed:  # every point has to be looked up
            cost[Part.SCALAR] += sizes.volume(domains.values()) * len(sparse)
        return cost


def _operations(node: Expression) -> int:
    if isinstance(node, Cancelling):
        return 4 * len(node.terms)
    return costs.operations(node.operator) if isinstance(node, Apply) and node.free else 0


@dataclass(frozen=True, eq=False)
class Placement:
    form: Form
    kept: frozenset[Term]  # those with a step of their own
    steps: tuple[Step, ...]  # producers first

    @property
    def fits(self) -> bool:
        return all(step.is_one_nest for step in self.steps)

    def cost(self, sizes: Sizes) -> Cost:
        return sizes.cached(self, lambda sizes: sum(step.cost(sizes) for step in self.steps))  # type: ignore[arg-type, return-value]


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
        found = [apart := self._placement(form, frozenset(choices))]
        for term in choices:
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
        steps += [self._step(term, kept, *result) for term, *result in results]  # type: ignore[arg-type]
        return Placement(form, kept, tuple(steps))

    def _step(
        self,
        term: Term,
        kept: frozenset[Term],
        result: Result | None = None,
        indices: tuple[Dimension, ...] = (),
    ) -> Step:
        key = term, frozenset(_frontier(term, kept)), result
        if key not in self._steps:
            operation = term.operation
            slots = indices if result else _slot_names(term)
            output = result.output if result else _access(term, slots)
            writer = _Writer(kept, output.free, self.program)
            value, dtype = writer.write(term, slots), operation.node.dtype
            pattern = result.pattern if result else _pattern(term, slots)
            # A value that is not finite sends the call back to the program as written.
            watch = bool(result) or writer.rewritten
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
    operations = {term: term.operation for term in order if term.operation.node.operator != LEAF}
    return [
        term
        for term, operation in operations.items()
        if operation.node.bound
        or (uses[term] > 1 and operation.node.dtype != BOOL and operation.slots)
        and operation.node.operator != INDICATOR
    ]


def _slot_names(term: Term) -> tuple[Dimension, ...]:
    return indices_over(term.operation.domains[slot] for slot in term.operation.slots)


def _access(term: Term, slots: Sequence[Dimension]) -> Access:
    return Access(f"t{term.number}", tuple(slots))


def _pattern(term: Term, slots: Sequence[Dimension]) -> Access | None:
    if (pattern := term.operation.pattern) is None:
        return None
    names = dict(zip(term.operation.slots, slots))
    renamed = dict(zip(pattern.access.free, (names[index] for index in pattern.indices)))
    return notation.rename(pattern.access, renamed)  # type: ignore[return-value]


class _Writer:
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
        access = _access(term, slots)
        if pattern := _pattern(term, slots):
            self.patterns[access] = pattern
        return access

    def _compute(self, term: Term, slots: tuple[Dimension, ...]) -> Expression:
        operation, node, outside = term.operation, term.operation.node, self.taken
        names = dict(zip(operation.slots, slots))
        if node.operator == LEAF:
            leaf = notation.rename(
                node.detail, {x: names[n] for n, x in enumerate(node.detail.free)}
            )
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
        self.rewritten |= sums and bool(operation.rewrites - {RESTRICT})
        value = _WRITERS.get(node.operator, _applied)(term, operands)
        reducer = node.detail if node.operator == REDUCE else notation.SUM
        return Reduce(value, bound, reducer) if bound else value


def _applied(term: Term, operands: list[Expression]) -> Expression:
    return Apply(term.operation.node.operator, tuple(operands))


def _sum(term: Term, operands: list[Expression]) -> Expression:
    if term.operation.node.detail and term.operation.node.dtype.kind in "fc":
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
    factors, divisors, conditions = [], [], []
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
