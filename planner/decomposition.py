"""A formula as steps, each of which is one kernel, one conversion or one call to BLAS.

Reductions are taken from the inside out. One stays in the kernel around it if the two can share
their loops, and is otherwise stored.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from ust.codegen.expression import (
    ORIGIN,
    SUM,
    Access,
    Apply,
    Coordinate,
    Expression,
    Extent,
    Literal,
    Reduce,
    Stored,
    Typed,
    accesses,
    joined,
    masked,
    nodes,
    outer_reductions,
    substitute,
    typed_children,
)
from ust.codegen.support import ordered
from ust.formats.axes import Dimension
from ust.formats.dtypes import BOOL, INT64, DType, accumulator_type

from .formula import Formula, Placement
from .kernels import Kernels, Request
from .ordering import Factor, contraction_order
from .steps import Described, Step
from .tensors import Tensors
from .terms import Product, with_bare_presence, without_idle_casts


def decompose(
    formula: Formula, operands: Mapping[str, Described], on_gpu: bool, deterministic: bool
) -> tuple[list[Step], str]:
    """The steps, and the name of the result."""
    decomposer = _Decomposer(Tensors(operands), on_gpu, deterministic)
    return decomposer.tensors.steps, decomposer.run(formula).operand


class _Decomposer:
    def __init__(self, tensors: Tensors, on_gpu: bool, deterministic: bool) -> None:
        self.tensors, self.kernels = tensors, Kernels(tensors, on_gpu, deterministic, self.compute)
        self.stored: dict[tuple[Expression, DType], Access] = {}
        self.fresh = (Dimension(f"also{n}") for n in count())

    def run(self, formula: Formula) -> Access:
        tensors, format, dtype = self.tensors, formula.format, formula.dtype
        value, extents = (
            formula.value,
            tensors.extents(formula.value, *filter(None, [formula.like])),
        )
        sizes = (node for node in nodes(value) if isinstance(node, Extent))
        value = substitute(value, {each: tensors.constant(extents[each.index]) for each in sizes})
        while isinstance(value, Typed) and value.dtype == dtype:
            value = value.value  # storing rounds it
        value = without_idle_casts(value, accumulator_type(dtype), lambda each: tensors[each].dtype)
        value = substitute(value, {each: self._plain(each) for each in accesses(value)})
        value = with_bare_presence(value)
        if formula.like is not None:
            return self._like(value, formula.like, dtype)
        indices = tuple(index for index in formula.indices if index != ORIGIN)
        sparse = not tensors.is_everywhere(value) and bool(indices)
        placement = formula.placement
        if sparse and indices != formula.indices and not placement:
            extents[ORIGIN] = 1
            places = (Literal(0) if d == ORIGIN else Coordinate(d) for d in formula.indices)
            placement = Placement(
                tuple(places), tuple(map(extents.__getitem__, formula.indices)), True
            )
        wants_dense = format is not None and format.is_strided
        dense = not sparse or (wants_dense and not placement)
        request = Request(
            indices, dtype, dense, formula.prunes, placement, format, asked=wants_dense
        )
        result = self.compute(value, request)
        if not placement and indices != formula.indices:
            result = tensors.alias(result, formula.indices)
        found = tensors[result].format
        if format is None or found == format or (wants_dense and found is None):
            return result
        if found and found.without_widths == format:
            return result
        return tensors.convert(result, format, dtype, final=True)

    def _plain(self, access: Access) -> Access:
        """An access with no `ORIGIN` and no index twice, of an array or a truly sparse tensor."""
        tensors, format = self.tensors, self.tensors[access].format
        if format and not format.is_sparse:
            access, format = tensors.densify(access, asked=True), None
        if access.indices == access.free:
            return access
        if format is None:
            return tensors.alias(access, access.free)
        spread, conditions = self._spread(access)
        extra = tuple(index for index in spread.indices if index not in access.free)
        term = masked(joined("and", [Stored(spread), *conditions]), spread)
        request = Request(access.free, tensors[access].dtype, not access.free, prunes=True)
        return self.compute(Reduce(term, extra), request)

    def _spread(self, access: Access) -> tuple[Access, list[Expression]]:
        """The access with an index of its own for each axis, and when the two mean the same."""
        indices: list[Dimension] = []
        conditions: list[Expression] = []
        for index in access.indices:
            indices.append(next(self.fresh) if index in (ORIGIN, *indices) else index)
            if index not in (ORIGIN, indices[-1]):
                same = Apply("eq", (Coordinate(index), Coordinate(indices[-1])))
                conditions.append(Typed(same, INT64))
        return Access(access.operand, tuple(indices)), conditions

    def _like(self, value: Expression, like: Access, dtype: DType) -> Access:
        slots, conditions = self._spread(like)
        if not self.tensors.format(slots).is_unique:  # the value at a slot is that of all its twins
            own = [
                each
                for each, leader in self.tensors.leaders(slots, value).items()
                if leader == slots
            ]
            merged = {each: self.kernels.canonical(each) for each in own if each in accesses(value)}
            if slots in merged or len(own) > 1:
                value = substitute(
                    value, dict[Any, Any]((Stored(each), Stored(slots)) for each in own) | merged
                )
        value = masked(joined("and", [Stored(slots), *conditions]), value)
        return self.compute(value, Request(slots.indices, dtype, dense=False, like=slots))

    def compute(self, value: Expression, request: Request) -> Access:
        """Add the steps that make a tensor of an expression."""
        dtype = accumulator_type(request.dtype)
        if self.tensors.is_everywhere(value):
            value = self._densified(value, dtype, request.asked)
        value = self._restricted(value, dtype)
        reductions = outer_reductions(value, dtype)
        value = substitute(
            value, {each: self._contracted(each, t) for each, t in reductions.items()}
        )
        if not self.kernels.fuses(value, request):
            reductions = outer_reductions(value, dtype)
            value = substitute(
                value, {each: self._store(each, t) for each, t in reductions.items()}
            )
            if self.tensors.is_everywhere(value):
                value = self._densified(value, dtype, request.asked)
        return self.kernels.add(value, request)

    def _store(self, value: Expression, dtype: DType) -> Access:
        if (value, dtype) not in self.stored:
            dense = self.tensors.is_everywhere(value) or not value.free
            if dense and isinstance(value, Reduce) and self._is_mostly_empty(value):
                dense = False
            self.stored[value, dtype] = self.compute(value, Request(value.free, dtype, dense))
        return self.stored[value, dtype]

    def _is_mostly_empty(self, reduction: Reduce) -> bool:
        """Whether a sum along a sparse operand has far more elements than that has entries."""
        if reduction.reducer != SUM or self.tensors.is_everywhere(reduction.value):
            return False
        extents = self.tensors.extents(reduction)
        return any(
            extents[index] > 64 * self.tensors[each].entries + 2**20
            for each in self.tensors.patterns(reduction)
            for index in set(each.indices) & set(reduction.free)
        )

    def _densified(self, value: Expression, dtype: DType, asked: bool) -> Expression:
        """An expression that is present everywhere, with its sparse parts written out."""
        reductions = outer_reductions(value, dtype).items()
        sparse = {each: t for each, t in reductions if not self.tensors.is_everywhere(each)}
        value = substitute(value, {each: self._store(each, t) for each, t in sparse.items()})
        return self._written_out(value, dtype, asked)

    def _written_out(self, value: Expression, dtype: DType, asked: bool) -> Expression:
        if self.tensors.is_everywhere(value):
            if isinstance(value, Reduce):
                return value
            children = (self._written_out(*each, asked) for each in typed_children(value, dtype))
            return value.with_children(tuple(children))
        stored = value if isinstance(value, Access) else self._store(value, dtype)
        return self.tensors.densify(stored, asked) if self.tensors[stored].format else stored

    def _restricted(self, value: Expression, dtype: DType) -> Expression:
        """Each reduction is computed only where the sparse operands around it leave it needed."""
        tensors, reductions = self.tensors, outer_reductions(value, dtype)
        first, *rest = ordered(tensors.support(value))
        needed = [each for each in first if all(each in other for other in rest)]
        sums = [each for each in needed if isinstance(each, Reduce) and each in reductions]
        if sums and len(reductions) > 1:
            value = substitute(value, {sums[0]: self._store(sums[0], reductions[sums[0]])})
            return self._restricted(value, dtype)
        masks = [each for each in needed if isinstance(each, Access) and len(each.free) > 1]
        replacements: dict[Expression, Expression] = {}
        for reduction in reductions:
            inside = [each for each in masks if set(each.free) <= set(reduction.free)]
            term = reduction.value
            if not inside or (reduction.reducer != SUM and not tensors.is_everywhere(term)):
                continue
            mask = min(inside, key=lambda each: tensors[each].entries)
            if not all(mask in sources for sources in tensors.support(term)):
                restricted = masked(Stored(mask), term)
                replacements[reduction] = reduction.with_children((restricted,))
        return substitute(value, replacements)

    def _contracted(self, reduction: Reduce, dtype: DType) -> Expression:
        """The reduction that is left for one kernel, once steps have taken the rest."""
        tensors, term = self.tensors, self._restricted(reduction.value, dtype)
        inner = outer_reductions(term, dtype)
        term = substitute(term, {each: self._store(each, type) for each, type in inner.items()})
        if tensors.is_everywhere(term):
            term = self._densified(term, dtype, asked=False)
        if reduction.reducer == SUM:
            term = self._ordered(term, reduction.free, dtype)
        left = tuple(index for index in term.free if index in reduction.indices)
        return Reduce(term, left, reduction.reducer)

    def _ordered(self, term: Expression, kept: Sequence[Dimension], dtype: DType) -> Expression:
        """The last group of factors in the best order, with steps for the groups before it."""
        parts = [self._simple(part, dtype) for part in Product.of(term).parts]
        constants = [part for part in parts if not part.term.free]
        parts = [part for part in parts if part.term.free]
        if len(parts) < 2:
            return (
                term if len(constants) + len(parts) < 2 else Product.joining(constants + parts).term
            )
        for n in range(len(parts)):  # an index that one factor has to itself is summed at once
            parts[n] = self._summed(parts[n : n + 1], parts[:n] + parts[n + 1 :], kept, dtype)
        if len(parts) > 2:
            extents = self.tensors.extents(*(part.term for part in parts), term)
            path = contraction_order([self._factor(part) for part in parts], kept, extents)
            for group in path[:-1]:
                members = [parts[n] for n in group]
                parts = [part for n, part in enumerate(parts) if n not in group]
                parts.append(self._summed(members, parts, kept, dtype))
        return Product.joining(constants + parts).term

    def _simple(self, part: Product, dtype: DType) -> Product:
        """A factor with several patterns in it is stored, so that it has one."""
        if len(self.tensors.patterns(part.term)) < 2:
            return part
        if part.factors:
            return Product((), (self._store(part.term, dtype),))
        return Product((self._store(part.conditions[0], BOOL),), ())

    def _summed(
        self, members: list[Product], others: list[Product], kept: Sequence[Dimension], dtype: DType
    ) -> Product:
        term = Product.joining(members).term
        needed = {*kept, *(index for part in others for index in part.term.free)}
        summed = tuple(index for index in term.free if index not in needed)
        if not summed and len(members) == 1:
            return members[0]
        if not set(term.free) <= set(self.tensors.extents(term)):  # only a coordinate has it
            return Product.joining(members)
        value = Reduce(term, summed) if summed else term
        if (value, dtype) not in self.stored:
            dense = self.tensors.is_everywhere(value) or not value.free
            dense &= not (isinstance(value, Reduce) and self._is_mostly_empty(value))
            if self.tensors.is_everywhere(term):
                term = self._densified(term, dtype, asked=False)
            last = Reduce(term, summed) if summed else term
            self.stored[value, dtype] = self.kernels.add(last, Request(value.free, dtype, dense))
        return Product((), (self.stored[value, dtype],))

    def _factor(self, part: Product) -> Factor:
        sparse = not self.tensors.is_everywhere(part.term)
        sparsity = self.tensors.sparsity(self.tensors.patterns(part.term)[0]) if sparse else None
        return Factor(frozenset(part.term.free), sparsity)
