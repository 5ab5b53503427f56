"""Nested reductions as a sequence of kernels, from the inside out.

A reduction stays in the kernel around it if the two can share their loops, and is otherwise stored.
"""

from collections.abc import Callable, Sequence

from ust.codegen.expression import (
    SUM,
    Access,
    Expression,
    Reduce,
    Stored,
    masked,
    nodes,
    outer_reductions,
    substitute,
    typed_children,
)
from ust.codegen.support import ordered
from ust.formats.axes import Dimension
from ust.formats.dtypes import BOOL, DType

from .kernels import Kernels
from .ordering import Factor, contraction_order
from .steps import Request
from .tensors import Tensors
from .terms import Product

# A sum is stored sparse if a dense one would have this many times its operand's entries, and more.
_MOSTLY_EMPTY, _SMALL = 64, 2**20


class Nesting:
    def __init__(self, tensors: Tensors, on_gpu: bool, deterministic: bool, exact: bool) -> None:
        self.exact, self.fills_gaps = exact, False
        self.tensors, self.kernels = tensors, Kernels(tensors, on_gpu, deterministic, self.compute)
        self.stored: dict[tuple[Expression, DType, bool], Access] = {}

    def compute(self, value: Expression, request: Request) -> Access:
        """Add the steps that make a tensor of an expression."""
        dtype, asked = request.compute, request.is_asked_dense
        value = self._restricted(self._densified(value, dtype, asked), dtype)
        value = _each_reduction(value, dtype, self._contracted)
        if not self.kernels.fuses(value, request):
            value = self._densified(_each_reduction(value, dtype, self._store), dtype, asked)
        return self.kernels.add(value, request)

    def _store(
        self, value: Expression, dtype: DType, dense: bool = False, is_ordered: bool = False
    ) -> Access:
        """Once, however often it occurs."""
        tensors = self.tensors
        dense = dense or tensors.is_everywhere(value) or not value.free
        dense &= not self._is_mostly_empty(value)
        if dense and is_ordered and self._has_gaps(value, dtype):
            dense = not (self.exact and value.free)
            self.fills_gaps |= not self.exact
        if (key := (value, dtype, dense)) not in self.stored:
            make = self.kernels.add if is_ordered else self.compute
            self.stored[key] = make(value, Request(value.free, dtype, dense))
        return self.stored[key]

    def _may_lack_terms(self, value: Expression) -> bool:
        is_sum = isinstance(value, Reduce) and value.reducer == SUM
        return is_sum and not self.tensors.is_everywhere(*value.children)

    def _has_gaps(self, value: Expression, dtype: DType) -> bool:
        """Whether a zero in place of missing terms could meet an infinity, and give NaN."""
        return dtype.kind in "fc" and self._may_lack_terms(value)

    def _is_mostly_empty(self, value: Expression) -> bool:
        tensors, extents = self.tensors, self.tensors.extents(value)
        return self._may_lack_terms(value) and any(
            extents[index] > _MOSTLY_EMPTY * tensors[each].entries + _SMALL
            for each in tensors.patterns(value)
            for index in set(each.indices) & set(value.free)
        )

    def _densified(self, value: Expression, dtype: DType, asked: bool = False) -> Expression:
        """If an expression is present everywhere, its sparse parts are written out."""
        tensors = self.tensors

        def stored_if_sparse(reduction: Reduce, dtype: DType) -> Expression:
            return reduction if tensors.is_everywhere(reduction) else self._store(reduction, dtype)

        def written_out(node: Expression, dtype: DType) -> Expression:
            if not tensors.is_everywhere(node):
                stored = node if isinstance(node, Access) else self._store(node, dtype)
                return tensors.densify(stored, asked) if tensors[stored].format else stored
            if isinstance(node, Reduce) or not tensors.patterns(node):
                return node
            return node.with_children(tuple(written_out(*e) for e in typed_children(node, dtype)))

        if not tensors.is_everywhere(value):
            return value
        return written_out(_each_reduction(value, dtype, stored_if_sparse), dtype)

    def _restricted(self, value: Expression, dtype: DType) -> Expression:
        """Each reduction is computed only where the sparse operands around it leave it needed."""
        tensors, reductions = self.tensors, outer_reductions(value, dtype)
        first, *rest = ordered(tensors.support(value))
        needed = [each for each in first if all(each in other for other in rest)]
        sums = [each for each in needed if isinstance(each, Reduce) and each in reductions]
        if sums and len(reductions) > 1:  # its pattern is a mask for the others
            stored = self._store(sums[0], reductions[sums[0]])
            return self._restricted(substitute(value, {sums[0]: stored}), dtype)
        masks = [each for each in needed if isinstance(each, Access) and len(each.free) > 1]
        tested = {node.value for node in nodes(value) if isinstance(node, Stored)}

        def restricted(reduction: Reduce, dtype: DType) -> Expression:
            term = reduction.value
            if reduction not in tested and self._sums_rows_of(reduction, masks):
                return self._store(reduction, dtype, dense=True)
            inside = [each for each in masks if set(each.free) <= set(reduction.free)]
            if not inside or (reduction.reducer != SUM and not tensors.is_everywhere(term)):
                return reduction
            mask = min(inside, key=lambda each: tensors[each].entries)
            if all(mask in sources for sources in tensors.support(term)):
                return reduction
            return reduction.with_children((masked(Stored(mask), term),))

        return _each_reduction(value, dtype, restricted)

    def _sums_rows_of(self, reduction: Reduce, masks: Sequence[Access]) -> bool:
        """Whether it has terms wherever one of the masks leaves it needed, so it can be dense."""
        patterns = self.tensors.patterns(reduction)
        if reduction.reducer != SUM or len(reduction.free) != 1 or len(patterns) != 1:
            return False

        def rows(access: Access) -> tuple[str, list[bool]]:
            axes = self.tensors.format(access).axes_over(access.indices)
            return self.tensors[access].pattern, [axis in reduction.free for axis in axes]

        return any(rows(patterns[0])[1]) and rows(patterns[0]) in map(rows, masks)

    def _contracted(self, reduction: Reduce, dtype: DType) -> Expression:
        """The reduction that is left for one kernel, once steps have taken the rest."""
        term = _each_reduction(self._restricted(reduction.value, dtype), dtype, self._store)
        term = self._densified(term, dtype)
        if reduction.reducer == SUM:
            term = self._ordered(term, reduction.free, dtype)
        left = tuple(index for index in term.free if index in reduction.indices)
        is_as_sparse = self.tensors.is_everywhere(term) == self.tensors.is_everywhere(reduction)
        if not left and reduction.reducer == SUM and is_as_sparse:
            return term
        return Reduce(term, left, reduction.reducer)

    def _ordered(self, term: Expression, kept: Sequence[Dimension], dtype: DType) -> Expression:
        """The last group of factors in the best order, with steps for the groups before it."""
        if len(parts := Product.of(term).parts) < 2:
            return term
        parts = [self._with_one_pattern(part, dtype) for part in parts]
        constants = [part for part in parts if not part.term.free]
        parts = [part for part in parts if part.term.free]
        if len(parts) > 1:
            for n, part in enumerate(parts):  # what a factor has to itself goes first
                parts[n] = self._summed([part], parts[:n] + parts[n + 1 :], kept, dtype)
        if len(parts) > 2:
            extents = self.tensors.extents(term, *(part.term for part in parts))
            for group in contraction_order(list(map(self._factor, parts)), kept, extents)[:-1]:
                members = [parts[n] for n in group]
                parts = [part for n, part in enumerate(parts) if n not in group]
                parts.append(self._summed(members, parts, kept, dtype))
        return Product.joining(constants + parts).term

    def _with_one_pattern(self, part: Product, dtype: DType) -> Product:
        if len(self.tensors.patterns(part.term)) < 2:
            return part
        if part.factors:
            return Product((), (self._store(part.term, dtype),))
        return Product((self._store(part.conditions[0], BOOL),), ())

    def _summed(
        self, members: list[Product], others: list[Product], kept: Sequence[Dimension], dtype: DType
    ) -> Product:
        """One factor for a group, without the indices that nothing else needs."""
        group = Product.joining(members)
        needed = {*kept, *(index for part in others for index in part.term.free)}
        summed = tuple(index for index in group.term.free if index not in needed)
        has_extents = set(group.term.free) <= set(self.tensors.extents(group.term))
        if not has_extents or (not summed and len(members) == 1):
            return group
        term = self._densified(group.term, dtype)
        value = Reduce(term, summed) if summed else term
        conditions = tuple(each for each in group.conditions if not each.free)
        if self.exact and not value.free and self._has_gaps(value, dtype):
            # One number cannot be stored sparse, so a flag says whether it has any terms.
            conditions += (self._store(Reduce(Stored(term), summed), BOOL),)
        return Product(conditions, (self._store(value, dtype, is_ordered=True),))

    def _factor(self, part: Product) -> Factor:
        sparse = not self.tensors.is_everywhere(part.term)
        sparsity = self.tensors.sparsity(self.tensors.patterns(part.term)[0]) if sparse else None
        return Factor(frozenset(part.term.free), sparsity)


def _each_reduction(
    value: Expression, dtype: DType, rewrite: Callable[[Reduce, DType], Expression]
) -> Expression:
    reductions = outer_reductions(value, dtype).items()
    return substitute(value, {each: rewrite(each, type) for each, type in reductions})
