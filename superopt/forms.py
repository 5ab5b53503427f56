"""Extraction: the algebraic forms of a program that are best at some size.

A form picks one node for each tensor that it needs. It also says where each is needed: a tensor
that is only ever multiplied by a sparse one is computed on that one's pattern alone. This is what
pushes a mask down through every elementwise operator and into the sums below.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import TypeVar

from ust.codegen.support import NEEDS_ALL

from . import costs
from .algebra import REDUCE, Algebra, Pattern, operand_supports
from .costs import Cost, Part, Sizes
from .egraph import LEAF, PRODUCT, SUM, Labels, Node, Ref
from .pruning import REGIMES, Pruner

RESTRICT = "restrict to a pattern"
_WIDTH = 8  # forms of each tensor on the way
_HOPELESS = 2  # times the best form's time, at every sample size


@dataclass(frozen=True, eq=False)
class Operation:
    """A node, and where it is computed."""

    tensor: int  # the class
    node: Node
    slots: Labels  # the node's indices, in the order of its class's slots
    domains: dict[int, str]
    pattern: Pattern | None  # its value is zero or unwanted elsewhere
    sources: tuple[Pattern, ...]  # the patterns that its loops follow
    reads: tuple[Labels, ...]  # the operands that follow none
    rewrites: frozenset[str]

    @property
    def is_new_sum(self) -> bool:
        return self.node.operator == SUM and not self.rewrites <= {RESTRICT}

    @property
    def is_guarded(self) -> bool:
        return self.node.operator == SUM and self.node.detail and self.node.dtype.kind in "fc"

    def cost(self, sizes: Sizes) -> Cost:
        """If it is fused as well as can be."""
        return sizes.cached(self, self._cost)

    def _cost(self, sizes: Sizes) -> Cost:
        node = self.node
        if node.operator == LEAF:
            return sizes.nothing()
        if node.operator in (SUM, PRODUCT, REDUCE):
            work = max(len(node.operands) - 1, 1) * (4 if self.is_guarded else 1)
        else:
            work = costs.operations(node.operator)
        sources = [(each.access.operand, each.indices) for each in self.sources]
        itemsize, sums = node.dtype.itemsize, int(bool(node.bound))
        cost = costs.nest(sizes, self.domains, sources, self.reads, work, itemsize, sums)
        if node.bound:
            thinning = [self.pattern.access.operand] if self.pattern else []
            kept = sizes.volume((self.domains[slot] for slot in self.slots), thinning)
            cost[Part.MOVED] += 2 * itemsize * kept
            cost[Part.LAUNCHES] += 1
        else:
            cost[Part.SCALAR] *= 0  # it shares its consumer's loops
        return cost


@dataclass(frozen=True, eq=False)
class Term:
    """An operation on other terms."""

    operation: Operation
    operands: Form
    number: int  # higher than its operands'

    @cached_property
    def has_new_sum(self) -> bool:
        """Whether a rewrite has made a sum in the polynomial that it is."""
        is_polynomial = self.operation.node.operator in (SUM, PRODUCT)
        inner = is_polynomial and any(term.has_new_sum for term in self.operands.terms)
        return self.operation.is_new_sum or inner

    @cached_property
    def parts(self) -> frozenset[Term]:
        return self.operands.parts | {self}

    @property
    def pieces(self) -> list[Operation]:
        return [term.operation for term in self.parts]

    @property
    def rewrites(self) -> frozenset[str]:
        return self.operands.rewrites | self.operation.rewrites

    def cost(self, sizes: Sizes) -> Cost:
        return self.operands.cost(sizes) + self.operation.cost(sizes)


@dataclass(frozen=True, eq=False)
class Form:
    """Some terms, which may share their parts."""

    terms: tuple[Term, ...] = ()
    parts: frozenset[Term] = frozenset()

    @property
    def pieces(self) -> list[Operation]:
        return [term.operation for term in self.parts]

    def extended(self, term: Term) -> Form:
        return Form((*self.terms, term), self.parts | term.parts)

    def admits(self, term: Term) -> bool:
        """A tensor must be computed in one way only, or `x - max(x)` might never be zero."""
        chosen = {each.operation.tensor: each.operation.node for each in self.parts}
        new = (each.operation for each in term.parts - self.parts)
        return all(chosen.get(each.tensor, each.node) == each.node for each in new)

    def cost(self, sizes: Sizes) -> Cost:
        return sizes.cached(self.parts, lambda sizes: sizes.total(self.pieces))

    @cached_property
    def rewrites(self) -> frozenset[str]:
        return frozenset().union(*(term.rewrites for term in self.terms))


Choice = TypeVar("Choice", bound=Term | Form)


class Extractor:
    def __init__(self, graph: Algebra, pruner: Pruner, restricts: bool = True) -> None:
        self.graph, self.pruner, self.restricts = graph, pruner, restricts
        self.supports = graph.supports()
        self._terms: dict[tuple[int, Pattern | None], list[Term]] = {}
        self._numbers = count()

    def forms(self, roots: Sequence[Ref], width: int) -> list[Form]:
        """With a term for each root."""
        options = [list(self._candidates(self.graph.find(root).id, None, width)) for root in roots]
        return self._combined([self._selected(each, width) for each in options], width)

    def _selected(self, candidates: list[Choice], width: int) -> list[Choice]:
        """The form as written always stays, since it agrees with the rest of the program."""
        written = [each for each in candidates if each.rewrites <= {RESTRICT}][:1]
        return list(dict.fromkeys([*written, *self.pruner.select(candidates, width)]))

    def _combined(self, options: Iterable[list[Term]], width: int) -> list[Form]:
        forms = [Form()]
        for terms in options:
            grown = [form.extended(term) for form in forms for term in terms if form.admits(term)]
            forms = self._selected(grown, width) if min(len(forms), len(terms)) > 1 else grown
        return forms

    def _best(self, id: int, wanted: Pattern | None) -> list[Term]:
        if (id, wanted) not in self._terms:
            self._terms[id, wanted] = []  # which ends a cycle
            candidates = list(self._candidates(id, wanted, _WIDTH))
            # What a program shares is a part of what it wrote, and costs less than it seems here.
            plain = [each for each in candidates if each.operation.rewrites <= {RESTRICT}]
            best = [*self._selected(candidates, _WIDTH), *self.pruner.select(plain, 2)]
            self._terms[id, wanted] = list(dict.fromkeys(best))
        return self._terms[id, wanted]

    def _candidates(self, id: int, wanted: Pattern | None, width: int) -> Iterator[Term]:
        graph, pruner, best = self.graph, self.pruner, None
        leaves = [node for node in graph.classes[id].nodes if node.operator == LEAF]
        for node in leaves or sorted(graph.classes[id].nodes, key=lambda n: len(graph.origins[n])):
            operation, demands = self._operation(node, wanted)
            pruner.counts["forms"] += 1
            own = costs.nanoseconds(operation.cost(pruner.samples))
            if best is not None:
                if pruner.spent() > 1:
                    return
                if pruner.prunes(REGIMES, bool((own > _HOPELESS * best).all())):
                    continue
            options = (self._best(ref.id, each) for ref, each in zip(node.operands, demands))
            if operation.is_new_sum:  # a guard sees only its own terms cancel, not theirs
                options = ([term for term in each if not term.has_new_sum] for each in options)
            for operands in self._combined(options, width):
                yield (term := Term(operation, operands, next(self._numbers)))
                time = costs.nanoseconds(term.cost(pruner.samples))
                best = time if best is None else time.clip(max=best)

    def _operation(
        self, node: Node, wanted: Pattern | None
    ) -> tuple[Operation, list[Pattern | None]]:
        """And where each operand is wanted, by its own slots."""
        owner, parts = self.graph.owner(node), operand_supports(node, self.supports)
        names = dict(enumerate(owner.indices))
        own = wanted or next(iter(_ordered(self.supports[owner.id])), None)
        pattern = own.renamed(names) if own else None
        gates = parts if node.operator == PRODUCT or node.operator in NEEDS_ALL else []
        gates = parts[1:] if node.operator == REDUCE else gates
        sources = tuple(dict.fromkeys([*filter(None, [pattern]), *_ordered(set().union(*gates))]))
        demands: list[Pattern | None] = []
        reads = []
        for ref, within in zip(node.operands, parts):
            slots = {index: n for n, index in enumerate(ref.indices)}
            covering = [each for each in sources if slots.keys() >= set(each.indices)]
            narrows = self.restricts and not within and not self.graph.stored(ref, LEAF)
            demands.append(covering[0].renamed(slots) if covering and narrows else None)
            if ref.indices and not within and not demands[-1]:
                reads.append(ref.indices)
        rewrites = self.graph.origins[node] | ({RESTRICT} if wanted else set())
        domains = self.graph.domains(node)
        operation = Operation(
            owner.id, node, owner.indices, domains, pattern, sources, tuple(reads), rewrites
        )
        return operation, demands


def _ordered(patterns: Iterable[Pattern]) -> list[Pattern]:
    return sorted(patterns, key=lambda each: (-len(each.indices), str(each.access), each.indices))
