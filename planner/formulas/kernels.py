"""The kind of kernel for one nest of loops, and the conversions that it needs first.

| Sparse patterns | Result                         | Loops                                       |
|-----------------|--------------------------------|---------------------------------------------|
| none, or one    | dense                          | fill it, following any format               |
| one             | has the pattern's indices      | fill the pattern's slots                    |
| one, or several | sparse otherwise               | join sorted levels, and append what is found |
| several         | dense                          | as for a sparse result, which is then spread |
"""

from collections.abc import Callable

from ust.codegen.expression import (
    SUM,
    Access,
    Assignment,
    Expression,
    Literal,
    Reduce,
    outer_reductions,
    substitute,
)
from ust.codegen.support import support
from ust.formats.format import TensorFormat, build
from ust.formats.levels import Compressed, Dense

from . import appends, filling
from .joins import Joiner, order_of
from .steps import Request
from .tensors import Tensors
from .terms import Product, hoisted, is_linear


class Kernels:
    """`compute` adds the steps for any expression, for what has to be split in two."""

    def __init__(
        self,
        tensors: Tensors,
        on_gpu: bool,
        deterministic: bool,
        compute: Callable[[Expression, Request], Access],
    ) -> None:
        self.tensors, self.compute = tensors, compute
        self.on_gpu, self.deterministic = on_gpu, deterministic

    def fuses(self, value: Expression, request: Request) -> bool:
        """Whether one nest of loops can compute the value's reductions and the rest of it."""
        tensors, reductions = self.tensors, outer_reductions(value, request.compute)
        if not reductions or (value in reductions and not request.placement):
            return True
        first, *others = reductions
        inner = tensors.patterns(*reductions)
        side_by_side = all(
            (set(each.free), set(each.indices)) == (set(request.indices), set(first.indices))
            and len(tensors.patterns(each)) == len(inner)
            for each in reductions
        )
        if request.placement or not side_by_side:
            return False
        outer = tensors.patterns(substitute(value, dict.fromkeys(reductions, Literal(0))))
        if not inner:
            blas = any(filling.blas_factors(tensors, *each) for each in reductions.items())
            return not (outer or blas)
        if len(inner) == 1 and request.dense:
            return not outer and all(map(tensors.is_everywhere, reductions))
        if len(inner) == 1 and set(inner[0].indices) <= set(request.indices):
            parts = (request.like, first) if request.like else (value,)
            alone = len(tensors.patterns(*parts)) == 1
            return alone and request.keeps_slots and not tensors.is_everywhere(value)
        alternatives = support(value, tensors.sparse, every_reduction=True)
        only_where_found = len(alternatives) == 1 and first in next(iter(alternatives))
        return only_where_found and not (others or request.dense or request.like)

    def add(self, value: Expression, request: Request) -> Access:
        """The value is one that `fuses`."""
        tensors, patterns = self.tensors, self.tensors.patterns(value)
        if request.like is not None:
            return filling.in_slots(tensors, value, request.like, request)
        if not patterns:
            if request.placement:
                raise ValueError("only the entries of a sparse result can be placed")
            return filling.dense(tensors, value, request)
        if request.dense:
            return self._towards_dense(value, request, patterns)
        if len(patterns) > 1:
            return self._appended(hoisted(value, request.compute), request)
        kept = set(patterns[0].indices) & set(request.indices)
        keeps_levels = len(kept) == len(patterns[0].indices) or 0 < len(kept) < len(request.indices)
        if keeps_levels and request.keeps_slots:
            return filling.in_own_slots(tensors, value, request)
        if nested := _dense_sums_first(value, patterns[0]):
            return self.compute(nested, request)
        return self._appended(value, request)

    def _towards_dense(self, value: Expression, request: Request, patterns: list[Access]) -> Access:
        tensors, reductions = self.tensors, list(outer_reductions(value, request.compute))
        if not reductions:
            sparse = self.add(value, request._replace(dense=False, prunes=False, format=None))
            return tensors.densify(sparse, request.is_asked_dense)
        (driver, *others), first = patterns, reductions[0]
        if others:
            return self._through_sparse(first, request, patterns)
        if len(reductions) == 1 and (nested := _dense_sums_first(first, driver)):
            return self.compute(substitute(value, {first: nested}), request)
        format, names = tensors.format(driver), {each.operand for each in tensors.leaders(value)}
        exact = format.is_unique or all(is_linear(each, names) for each in reductions)
        if exact and not request.indices and not tensors.has_gaps(driver):
            if flat := filling.over_values(tensors, value, driver):
                return filling.dense(tensors, flat, request)
        if self.on_gpu and (self.deterministic or any(each.reducer != SUM for each in reductions)):
            # Without atomic sums, one group of threads must find all of an element's terms.
            by_rows = _by_rows(format, driver, request)
            if by_rows.is_sparse and format.without_widths != by_rows:
                value = tensors.converted(value, driver, by_rows)
        elif not exact:
            value = tensors.converted(value, driver, format.plain.canonical)
        return filling.dense(tensors, value, request)

    def _through_sparse(self, whole: Reduce, request: Request, patterns: list[Access]) -> Access:
        kept = whole.free or patterns[0].indices[:1]
        # A third pattern can serve as a mask, which keeps the loops' work in a workspace.
        masks = [each for each in patterns if set(whole.free) < set(each.indices)]
        if masks and len(patterns) > 2:
            kept = min(masks, key=lambda each: self.tensors[each].entries).indices
        early = tuple(index for index in whole.indices if index not in kept)
        late = tuple(index for index in kept if index in whole.indices)
        partial = Reduce(whole.value, early, whole.reducer) if early else whole.value
        terms = self.compute(partial, Request(kept, request.compute, dense=False, prunes=True))
        return self.add(Reduce(terms, late, whole.reducer), request)

    def _appended(self, value: Expression, request: Request) -> Access:
        tensors, value = self.tensors, self.tensors.distinct(value)
        assignment = Assignment(Access("out", request.indices), value, request.compute)
        if request.keeps_slots and (step := appends.in_layout(tensors, assignment, request.dtype)):
            return step
        leaders, layout = tensors.leaders(value), self._inherited_layout(assignment, request)
        joiner = Joiner(
            assignment, tensors.described, leaders, tensors.extents(value), not self.on_gpu
        )
        wanted = None if request.placement else request.format or layout
        join = joiner.best(order_of(wanted, request.indices), request.prunes)
        if len(assignment.reductions) == 1 and joiner.listing_cost() < join.cost:
            if listed := self._by_listing(assignment, request):
                return listed
        value = join.value
        for leader in dict.fromkeys(leaders.values()):
            if format := join.conversions.get(leader.operand):
                value = tensors.converted(value, leader, format)
        request = request._replace(format=request.format or layout)
        result = appends.joined(tensors, tensors.distinct(value), join, request)
        if layout and tensors.format(result).without_widths != layout:
            return tensors.convert(result, layout, final=True)
        return tensors.canonical(result)

    def _inherited_layout(self, assignment: Assignment, request: Request) -> TensorFormat | None:
        """An elementwise result is laid out as its first sparse operand with all the indices."""
        if assignment.reductions or request.placement or request.format:
            return None
        for each in self.tensors.patterns(assignment.value):
            if set(each.indices) == set(request.indices):
                order = [each.indices.index(index) for index in request.indices]
                return self.tensors.format(each).transposed(order).plain.canonical
        return None

    def _by_listing(self, assignment: Assignment, request: Request) -> Access | None:
        """Store every term, which leaves a reduction over one operand."""
        ((reduction, dtype),) = assignment.reductions.items()
        if isinstance(reduction.value, Access):
            return None
        every = Request(reduction.value.free, dtype, dense=False, prunes=True)
        terms = reduction.with_children((self.add(reduction.value, every),))
        if assignment.value == reduction:
            return self.add(terms, request)
        total = self.add(terms, Request(reduction.free, dtype, dense=False))
        return self.add(substitute(assignment.value, {reduction: total}), request)


def _dense_sums_first(value: Expression, driver: Access) -> Expression | None:
    """A reduction over both dense and stored indices, as one over each kind."""
    if not isinstance(value, Reduce):
        return None
    dense = tuple(index for index in value.indices if index not in driver.indices)
    stored = tuple(index for index in value.indices if index in driver.indices)
    # A slot without terms holds zero, which is the identity only of a sum.
    may_be_empty = value.reducer != SUM and Product.of(value.value, splits=False).conditions
    if not (dense and stored) or may_be_empty:
        return None
    return Reduce(Reduce(value.value, dense, value.reducer), stored, value.reducer)


def _by_rows(format: TensorFormat, access: Access, request: Request) -> TensorFormat:
    pairs = sorted(
        zip(access.indices, format.dimensions), key=lambda p: p[0] not in request.indices
    )
    chain = ((d, Dense() if index in request.indices else Compressed()) for index, d in pairs)
    return build(format.dimensions, tuple(chain))
