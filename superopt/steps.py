"""One nest of loops in a plan, and what it costs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ust.codegen import expression as notation
from ust.codegen.expression import Access, Apply, Assignment, Expression, Reduce
from ust.codegen.support import support
from ust.formats.axes import Dimension
from ust.formats.dtypes import DType

from . import costs
from .algebra import Cancelling
from .costs import Cost, Part, Sizes
from .program import domain_of

_LANES = 12  # elements that a vector does in the time of one scalar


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
    def lanes(self) -> Dimension | None:
        """The only dense index, if the step gathers rows along it for each entry of a pattern."""
        walked = {index for each in self.patterns.values() for index in each.free}
        dense = [each for each in self.reads if each not in self.patterns]
        others = {index for each in dense for index in each.free} - walked
        summed = walked.intersection(self.reductions[0].indices if self.reductions else ())
        gathers = any(summed.intersection(each.free) for each in dense)
        return others.pop() if gathers and len(others) == 1 else None

    @cached_property
    def columns(self) -> Dimension | None:
        """The index that the lanes of a dense product run along, as a rule."""
        free = self.assignment.output.free
        shared = any(not set(free[-1:]) <= set(each.free) for each in self.reads)
        return free[-1] if self.reductions and shared and not self.follows_a_pattern else None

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

    def renamed(self, names: Mapping[Dimension, Dimension]) -> Step:
        return self._changed(lambda part: notation.rename(part, names))

    def mapped(self, function: Callable[[Access], Access]) -> Step:
        def visit(node: Expression) -> Expression:
            return function(node) if isinstance(node, Access) else node

        return self._changed(lambda part: notation.transform(part, visit))

    def _changed(self, new: Callable[[Any], Any]) -> Step:
        old = self.assignment
        parts = {"output": new(old.output), "pattern": old.pattern and new(old.pattern)}
        patterns = {new(access): new(each) for access, each in self.patterns.items()}
        return Step(replace(old, value=new(old.value), **parts), self.stored_as, patterns)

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
        output, value, reductions = self.assignment.output, self.assignment.value, self.reductions
        results = {each: Access("", output.free) for each in reductions}
        cost = self._nest(sizes, output.free, [notation.substitute(value, results)], False)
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
        accesses = [each for each in parts if isinstance(each, Access) and each.free]
        sparse = {self.patterns[each] for each in accesses if each in self.patterns}
        reads = [each.free for each in accesses if each not in self.patterns]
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
