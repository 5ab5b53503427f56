"""The kind of kernel for one nest of loops, and the conversions that it needs first."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ust.codegen.expression import (
    SUM,
    Access,
    Assignment,
    Coordinate,
    Expression,
    Literal,
    Reduce,
    Stored,
    accesses,
    nodes,
    outer_reductions,
    substitute,
    transform,
)
from ust.codegen.support import support
from ust.formats.axes import Dimension
from ust.formats.dtypes import DType, accumulator_type
from ust.formats.format import TensorFormat, build
from ust.formats.levels import Compressed, Dense
from ust.formats.storage import val_shape

from . import appends, memory, outputs
from .estimates import volume
from .formula import Placement
from .joins import Joiner, affords_root, is_searchable, nested_format
from .steps import Compute, Described, Multiply, Unwrap, Wrap
from .tensors import Tensors
from .terms import Product, hoisted, is_linear

_WORTH_BLAS = 2**14  # multiplications


class Request(NamedTuple):
    indices: tuple[Dimension, ...]
    dtype: DType
    dense: bool
    prunes: bool = False
    placement: Placement | None = None
    format: TensorFormat | None = None  # that the result will be converted to, unless it has it
    like: Access | None = None
    asked: bool = False  # the user wants it dense, however large

    @property
    def keeps_slots(self) -> bool:
        return not (self.dense or self.prunes or self.placement)


class Kernels:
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
        tensors, reductions = self.tensors, outer_reductions(value, accumulator_type(request.dtype))
        if not reductions or (value in reductions and not request.placement):
            return True
        first, *others = reductions
        if request.placement or any(set(r.free) != set(request.indices) for r in reductions):
            return False
        if any(set(each.indices) != set(first.indices) for each in others):
            return False
        inner = [tensors.patterns(each) for each in reductions]
        if len({len(tensors.patterns(*reductions)), *map(len, inner)}) > 1:
            return False
        outer = tensors.patterns(substitute(value, dict.fromkeys(reductions, Literal(0))))
        if not inner[0]:
            return not outer and not any(self._multiplied(*each) for each in reductions.items())
        if len(inner[0]) == 1 and request.dense:
            return not outer and all(map(tensors.is_everywhere, reductions))
        if len(inner[0]) == 1 and set(inner[0][0].indices) <= set(request.indices):
            alone = len(tensors.patterns(value)) == 1 or request.like is not None
            own = len(tensors.patterns(request.like or first, first)) == 1
            return alone and own and not tensors.is_everywhere(value) and request.keeps_slots
        alternatives = support(value, tensors.sparse, every_reduction=True)
        joins = len(alternatives) == 1 and all(first in each for each in alternatives)
        return joins and not (others or request.dense or request.like)

    def add(self, value: Expression, request: Request) -> Access:
        """The value's reductions are side by side, and `fuses` has allowed them."""
        tensors = self.tensors
        patterns, reductions = tensors.patterns(value), outer_reductions(value, request.dtype)
        if request.like is not None:
            return self._in_slots(value, request.like, request)
        if not patterns:
            if request.placement:
                raise ValueError("only the entries of a sparse result can be placed")
            return self._dense(value, request)
        if request.dense:
            return self._towards_dense(value, request, patterns)
        if len(patterns) == 1 and request.keeps_slots:
            kept = [index for index in patterns[0].indices if index in request.indices]
            if len(kept) == len(patterns[0].indices) or 0 < len(kept) < len(request.indices):
                return self._in_kept_slots(value, request, kept)
        if reductions and not patterns[1:] and (lone := self._dense_sums(value, patterns[0])):
            return self.compute(lone, request)
        return self._appended(value, request)

    def canonical(self, access: Access) -> Access:
        """Sorted and unique, in its own layout."""
        format = self.tensors.format(access)
        if format.without_widths == format.canonical:
            return access
        return self.tensors.convert(access, format.canonical)

    def _converted(self, value: Expression, leader: Access, format: TensorFormat) -> Expression:
        """With a pattern's operands in a format, which is over the leader's subscripts."""
        tensors, replacements = self.tensors, {}
        for each, its in tensors.leaders(leader, value).items():
            if its == leader and each in accesses(value):
                order = [leader.indices.index(index) for index in each.indices]
                replacements[each] = tensors.convert(each, format.transposed(order))
        first, *others = replacements.values()
        for each in others:  # the same conversion of the same slots
            tensors.described[each.operand] = tensors[each]._replace(pattern=tensors[first].pattern)
        return substitute(value, dict(replacements.items()))

    def _distinct(self, value: Expression, first: Access | None = None) -> Expression:
        """With a name for each sparse access, since loops keep their place in it by that."""
        named: dict[str, Access] = {first.operand: first} if first else {}
        sparse = self.tensors.leaders(value)
        again = [each for each in sparse if named.setdefault(each.operand, each) != each]
        return substitute(value, {each: self.tensors.alias(each, each.indices) for each in again})

    def _dense(self, value: Expression, request: Request) -> Access:
        tensors, dtype = self.tensors, accumulator_type(request.dtype)
        extents, value = tensors.extents(value), self._distinct(value)
        memory.check_dense([extents[index] for index in request.indices], request.dtype)
        if isinstance(value, Reduce) and (pair := self._multiplied(value, dtype)):
            left, right = (
                each
                if isinstance(each, Access)
                else self._dense(each, Request(each.free, dtype, True))
                for each in pair
            )
            result = tensors.dense(request.indices, extents, request.dtype)
            tensors.steps.append(Multiply(result, left, right, request.dtype))
            return result
        result = tensors.dense(request.indices, extents, request.dtype)
        assignment = Assignment(result, value, dtype)
        tensors.steps.append(Compute(assignment, request.dtype, tensors.followers(value)))
        return result

    def _multiplied(self, reduction: Reduce, dtype: DType) -> Sequence[Expression] | None:
        """The two dense matrices, if BLAS is the best at their product."""
        tensors, product = self.tensors, Product.of(reduction.value)
        if reduction.reducer != SUM or dtype.kind not in "fc" or tensors.patterns(reduction):
            return None
        if product.conditions or len(product.factors) != 2 or not reduction.indices:
            return None
        left, right = (set(each.free) for each in product.factors)
        whole = all(set(each.free) <= set(tensors.extents(each)) for each in product.factors)
        shared = whole and set(reduction.indices) <= left & right and left - right and right - left
        large = shared and volume(left | right, tensors.extents(reduction)) >= _WORTH_BLAS
        return product.factors if large else None

    def _towards_dense(self, value: Expression, request: Request, patterns: list[Access]) -> Access:
        tensors, dtype = self.tensors, accumulator_type(request.dtype)
        reductions = list(outer_reductions(value, dtype))
        if not reductions:
            sparse = self.add(value, request._replace(dense=False, prunes=False, format=None))
            return tensors.densify(sparse, request.asked)
        driver, first = patterns[0], reductions[0]
        if len(patterns) > 1:
            kept = first.free or driver.indices[:1]
            # A third pattern can serve as a mask, which keeps the loops' work in a workspace.
            masks = [e for e in patterns if len(patterns) > 2 and set(first.free) < set(e.indices)]
            kept = min(masks, key=lambda e: tensors[e].entries).indices if masks else kept
            summed = tuple(index for index in first.indices if index not in kept)
            partial = Reduce(first.value, summed, first.reducer) if summed else first.value
            terms = self.compute(partial, Request(kept, dtype, dense=False, prunes=True))
            rest = tuple(index for index in kept if index in first.indices)
            return self.add(Reduce(terms, rest, first.reducer), request)
        if len(reductions) == 1 and (lone := self._dense_sums(first, driver)):
            return self.compute(substitute(value, {first: lone}), request)
        names = {each.operand for each in tensors.leaders(value)}
        format, adds = tensors.format(driver), all(each.reducer == SUM for each in reductions)
        exact = format.is_unique or all(is_linear(each, names) for each in reductions)
        whole = exact and not request.indices and not (format.is_coded or self._overhangs(driver))
        if whole and (flat := self._over_values(value, driver)):
            return self._dense(flat[0], request)
        if self.on_gpu and (self.deterministic or not adds):
            dimensions = dict(zip(driver.indices, format.dimensions))
            rows = [(dimensions[d], Dense()) for d in driver.indices if d in request.indices]
            rest_ = [
                (dimensions[d], Compressed()) for d in driver.indices if d not in request.indices
            ]
            by_rows = build(format.dimensions, (*rows, *rest_))
            if rest_ and format.without_widths != by_rows:
                value = self._converted(value, driver, by_rows)
        elif not exact:
            value = self._converted(value, driver, format.plain.canonical)
        return self._dense(value, request)

    def _dense_sums(self, value: Expression, driver: Access) -> Expression | None:
        """A reduction over both dense and stored indices, as one that stores the first kind's."""
        if not isinstance(value, Reduce):
            return None
        dense = tuple(index for index in value.indices if index not in driver.indices)
        stored = tuple(index for index in value.indices if index in driver.indices)
        if not (dense and stored):
            return None
        inner = Reduce(value.value, dense, value.reducer)
        if value.reducer != SUM and Product.of(value.value, splits=False).conditions:
            return None  # a slot without terms would hold a zero, and not the identity
        return Reduce(inner, stored, value.reducer)

    def _overhangs(self, access: Access) -> bool:
        format = self.tensors.format(access)
        return bool(
            format.inverse.overhanging(dict(zip(format.dimensions, self.tensors[access].shape)))
        )

    def _over_values(self, value: Expression, driver: Access) -> tuple[Expression, Access] | None:
        """The same on plain arrays of stored values, if nothing else varies; and one such array."""
        tensors, leaders = self.tensors, self.tensors.leaders(driver, value)
        varying = [each for each in accesses(value) if each.indices]
        if any(leaders.get(each) != driver for each in varying):
            return None
        if any(isinstance(node, Coordinate) for node in nodes(value)):
            return None
        shape = val_shape(
            tensors.format(driver), tensors[driver].shape, int(tensors[driver].entries)
        )
        slots, arrays = tuple(Dimension(f"slot{n}") for n in range(len(shape))), {}
        for each in dict.fromkeys([driver, *varying]):
            arrays[each] = tensors.new(slots, Described(None, shape, tensors[each].dtype))
            tensors.steps.append(Unwrap(arrays[each].operand, each.operand))

        def over_slots(node: Expression) -> Expression:
            if isinstance(node, Reduce):
                return replace(node, indices=slots)
            return arrays.get(node, node) if isinstance(node, Access) else node

        return transform(value, over_slots), arrays[driver]

    def _in_kept_slots(self, value: Expression, request: Request, kept: list[Dimension]) -> Access:
        """The result has the one pattern's slots, or the first levels of them."""
        tensors, (driver,) = self.tensors, self.tensors.patterns(value)
        format, extra = tensors.format(driver), len(request.indices) > len(kept)
        axes = format.axes_over(driver.indices)
        if len(kept) < len(driver.indices):
            last = len(kept) - 1
            leads = set(axes[: len(kept)]) == set(kept) and not format.levels[last].full
            if not (leads and is_searchable(tensors[driver]) and not format.groups(last)):
                order = [*kept, *(index for index in driver.indices if index not in kept)]
                value = self._converted(value, driver, nested_format(driver.indices, order, False))
        elif extra and (format.is_coded or not tensors[driver].regular):
            value = self._converted(value, driver, format.plain.canonical)
        elif format.without_widths != format.canonical:
            value = self._converted(value, driver, format.canonical)
        return self._in_slots(value, tensors.patterns(value)[0], request)

    def _in_slots(self, value: Expression, driver: Access, request: Request) -> Access:
        tensors, dtype, indices = self.tensors, accumulator_type(request.dtype), request.indices
        for other in tensors.patterns(driver, value)[1:]:
            if not is_searchable(tensors[other]):
                value = self._converted(value, other, self._searchable(other))
        old, value = tensors[driver], self._distinct(_hoisting(value, dtype), driver)
        format, same = tensors.format(driver), set(indices) == set(driver.indices)
        has_gaps = format.is_coded or self._overhangs(driver)
        plain = same and not outer_reductions(value, dtype) and not (request.like and has_gaps)
        if plain and (flat := self._over_values(value, driver)):
            slots = flat[1].indices
            whole = flat[0] if flat[0].free else Product((Stored(flat[1]),), (flat[0],)).term
            values = self._dense(whole, Request(slots, request.dtype, dense=True))
            result = tensors.new(driver.indices, old._replace(dtype=request.dtype))
            tensors.steps.append(Wrap(result.operand, values.operand, driver.operand))
        else:
            order = driver.indices if same else indices
            extents = tensors.extents(driver, value)
            own = format if same else outputs.slot_format(format, driver.indices, indices)
            entries = old.entries * volume(set(indices) - set(driver.indices), extents)
            shape = tuple(extents[index] for index in order)
            new = (
                old._replace(dtype=request.dtype)
                if same
                else Described(own, shape, request.dtype, entries)
            )
            result = tensors.new(order, new)
            assignment = Assignment(result, value, dtype, pattern=driver)
            followers = tensors.followers(driver, value)
            tensors.steps.append(Compute(assignment, request.dtype, followers, own))
        return result if result.indices == indices else tensors.alias(result, indices)

    def _searchable(self, access: Access) -> TensorFormat:
        tensor = self.tensors[access]
        dense_root = affords_root(tensor.shape[0], tensor.entries)
        return nested_format(access.indices, access.indices, dense_root)

    def _appended(self, value: Expression, request: Request) -> Access:
        tensors, dtype, placement = self.tensors, accumulator_type(request.dtype), request.placement
        if len(tensors.patterns(value)) > 1:
            value = _hoisting(value, dtype)
        value = self._distinct(value)
        patterns, extents = tensors.patterns(value), tensors.extents(value)
        assignment = Assignment(Access("out", request.indices), value, dtype)
        layout = None
        if not assignment.reductions and not placement and not request.format:
            whole = (each for each in patterns if set(each.indices) == set(request.indices))
            layout = next((_reindexed(tensors.format(e), e, request.indices) for e in whole), None)
        if request.keeps_slots and (step := appends.in_layout(tensors, assignment, request.dtype)):
            return step
        joiner = Joiner(
            assignment, tensors.described, tensors.leaders(value), extents, not self.on_gpu
        )
        wanted = None if placement else request.format or layout
        join = joiner.best(appends.order_of(wanted, request.indices), request.prunes)
        if len(assignment.reductions) == 1 and joiner.listing_cost() < join.cost:
            if listed := self._by_listing(assignment, request):
                return listed
        value = join.value
        for name, format in join.conversions.items():
            value = self._converted(value, next(e for e in patterns if e.operand == name), format)
        result = appends.joined(
            tensors,
            self._distinct(value),
            join,
            request.indices,
            request.dtype,
            request.prunes,
            placement,
        )
        found = tensors.format(result)
        if layout and found.without_widths != layout.plain.canonical:
            return tensors.convert(result, layout.plain.canonical, final=True)
        return result if found.sorted_levels == len(found.levels) else self.canonical(result)

    def _by_listing(self, assignment: Assignment, request: Request) -> Access | None:
        """Store every term, which leaves a reduction over one operand."""
        ((reduction, dtype),) = assignment.reductions.items()
        if isinstance(reduction.value, Access):
            return None
        request_all = Request(reduction.value.free, dtype, dense=False, prunes=True)
        terms = reduction.with_children((self.add(reduction.value, request_all),))
        if assignment.value == reduction:
            return self.add(terms, request)
        total = self.add(terms, Request(reduction.free, dtype, dense=False))
        return self.add(substitute(assignment.value, {reduction: total}), request)


def _hoisting(value: Expression, dtype: DType) -> Expression:
    return substitute(value, {each: hoisted(each) for each in outer_reductions(value, dtype)})


def _reindexed(format: TensorFormat, access: Access, indices: Sequence[Dimension]) -> TensorFormat:
    return format.transposed([access.indices.index(index) for index in indices])
