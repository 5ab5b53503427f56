"""Loops over several sparse operands, or towards a pattern that is not known beforehand.

The result is built in its own order. Either the loops reach its elements in that order, with any
sum innermost, or they do so up to its last index, whose terms then meet in a workspace.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ust.codegen.expression import Access, Assignment, Expression, accesses, substitute
from ust.codegen.lowering.marks import MOST_COORDINATES, tiers_for
from ust.codegen.schedule import Loop, Schedule
from ust.codegen.support import ordered, support
from ust.formats.axes import Dimension, standard_dimensions
from ust.formats.format import TensorFormat, build
from ust.formats.levels import Compressed, Dense

from .estimates import Extents, join_size, volume
from .steps import Described

Order = tuple[Dimension, ...]
# Nanoseconds for each point, roughly.
_VISIT, _SEARCH, _CONVERT, _SORT, _CLEAR = 1.0, 4.0, 3.0, 12.0, 0.25
_SMALL = 4096  # an array with a place for each of this many coordinates costs next to nothing
_TERMS_PER_WORD = 6  # whose marks in one more tier cost as much as sweeping a word of flags
_LOPSIDED = 48  # terms that are added in the time that it takes to search for one


class Join(NamedTuple):
    cost: float
    value: Expression  # less a sum that has only one term
    outputs: Order  # as the result stores them
    schedule: Schedule
    conversions: Mapping[str, TensorFormat]
    work: float
    entries: float


def order_of(format: TensorFormat | None, indices: Sequence[Dimension]) -> Order:
    """The indices, as nearly as they can be in the order of a format's levels."""
    axes = format.parts[0].axes_over(indices) if format else indices
    return tuple(dict.fromkeys(d for axis in axes for d in sorted(axis.dimensions, key=str)))


def nested_format(indices: Order, order: Sequence[Dimension], dense_root: bool) -> TensorFormat:
    """A level for each of an operand's indices, in the order of the loops."""
    dimensions = standard_dimensions(len(indices))
    axes = [dimensions[indices.index(index)] for index in order if index in indices]
    levels = [Dense() if dense_root and len(axes) > 1 else Compressed()]
    return build(dimensions, tuple(zip(axes, levels + [Compressed()] * len(axes))))


def affords_root(extent: int, entries: float) -> bool:
    return extent <= 4 * entries + _SMALL


def is_searchable(tensor: Described) -> bool:
    """Whether a coordinate can be found in it, one dimension after another."""
    format = tensor.format
    assert format is not None
    plain = all(axis in format.dimensions for axis in format.axes) and tensor.regular
    return plain and format.without_widths == format.canonical and not format.is_coded


class Joiner:
    """`leaders` gives each sparse access the one whose levels are walked for it."""

    def __init__(
        self,
        assignment: Assignment,
        tensors: Mapping[str, Described],
        leaders: Mapping[Access, Access],
        extents: Extents,
        has_workspaces: bool,
    ) -> None:
        self.assignment, self.tensors, self.extents = assignment, tensors, extents
        self.leaders, self.has_workspaces = leaders, has_workspaces
        self.sparse = list(dict.fromkeys(leaders.values()))
        self.outputs = assignment.output.indices
        self.reduction = next(iter(assignment.reductions), None)
        self.summed = self.reduction.indices if self.reduction else ()

    def best(self, preferred: Order, prunes: bool) -> Join:
        """`preferred` is an order of the outputs that needs no conversion afterwards."""

        def cost(join: Join) -> float:
            return join.cost + (join.outputs != preferred) * (1 + _CONVERT * join.entries / 8)

        return min(self._joins(preferred, prunes), key=cost)

    def listing_cost(self) -> float:
        """Of storing every term, and then sorting and adding them."""
        assert self.reduction is not None
        term = self.reduction.value
        orders = self._induced((*self.outputs, *self.summed))
        listing = min((self._join(term, order, order) for order in orders), key=lambda j: j.cost)
        return listing.cost + listing.entries * _SORT + 2 * _SMALL

    def _joins(self, preferred: Order, prunes: bool) -> Iterator[Join]:
        for outputs in dict.fromkeys([preferred, *self._induced(self.outputs)]):
            for summed in self._induced(self.summed):
                yield self._join(self.assignment.value, outputs, (*outputs, *summed))
                if summed:
                    yield from self._gathering(outputs, summed, prunes)

    def _induced(self, indices: Order) -> list[Order]:
        """The orders of some indices that follow each operand's levels as far as they go."""
        stored = [self._stored_order(each) for each in self.sparse]
        everyone = [index for order in stored for index in order] + list(indices)
        orders = (dict.fromkeys([*first, *everyone]) for first in stored)
        return list(dict.fromkeys(tuple(d for d in order if d in indices) for order in orders))

    def _stored_order(self, access: Access) -> Order:
        return order_of(self._format(access), access.indices)

    def _format(self, access: Access) -> TensorFormat:
        format = self.tensors[access.operand].format
        assert format is not None
        return format

    def _gathering(self, outputs: Order, summed: Order, prunes: bool) -> Iterator[Join]:
        value, reduction = self.assignment.value, self.reduction
        assert reduction is not None
        *above, last = outputs
        order = (*above, *summed, last)
        if len(self.assignment.reductions) == 1 and self._has_one_term(order):
            yield self._join(substitute(value, {reduction: reduction.value}), outputs, order)
            return
        if not (above and self.has_workspaces and len(self.assignment.reductions) == 1):
            return
        around = substitute(value, {reduction: Access("total")})
        outside = {self.leaders[each] for each in accesses(around) if each in self.leaders}
        masks = [each for each in self._required(around) if last in each.indices]
        if not masks and (prunes or any(last in each.indices for each in outside)):
            return
        join = self._join(reduction.value, outputs, order)
        size = self.extents[last]
        if size > min(MOST_COORDINATES, 16 * join.work + 16 * _SMALL):
            return
        terms = join.work / max(volume(above, self.extents), 1)
        tiers, sweeps = tiers_for(size, terms / _TERMS_PER_WORD)
        schedule, entries = replace(join.schedule, workspace=tiers, sweeps=sweeps), join.entries
        if masks:
            mask = min(masks, key=lambda each: self.tensors[each.operand].entries)
            drain = Loop(last, over=self._over([[mask]], last, self._formats(order), order))
            walked = schedule.loops[-1].over
            lopsided = _LOPSIDED if len(walked) == len(drain.over) == 1 else 0
            schedule = replace(schedule, sweeps=False, drain=drain, lopsided=lopsided)
            entries = self._points(around, outputs)
        extra = size * _CLEAR + entries * 2 * _VISIT
        cost, work = join.cost + extra, join.work + extra
        yield Join(cost, value, outputs, schedule, join.conversions, work, entries)

    def _has_one_term(self, order: Order) -> bool:
        """Whether the loops over the summed indices each follow a level with one child."""
        assert self.reduction is not None
        formats, single = self._formats(order), set()
        for access in self._required(self.reduction.value):
            format = formats[access]
            for k, axis in enumerate(format.axes_over(access.indices)):
                if k and not format.levels[k].branches and not format.groups(k - 1):
                    single.add(axis)
        return single.issuperset(self.summed)

    def _alternatives(self, expression: Expression) -> list[list[Access]]:
        """The sets of operands, one of which must be all there, looking into reductions."""
        terms = {each: each.value for each in self.assignment.reductions}
        flat, names = substitute(expression, terms), {each.operand for each in self.leaders}
        return [
            list(dict.fromkeys(self.leaders[each] for each in sources if isinstance(each, Access)))
            for sources in ordered(support(flat, names))
        ]

    def _required(self, expression: Expression) -> list[Access]:
        first, *rest = self._alternatives(expression)
        return [each for each in first if all(each in other for other in rest)]

    def _points(self, expression: Expression, indices: Order) -> float:
        return sum(self._size(indices, each, indices) for each in self._alternatives(expression))

    def _size(self, indices: Order, operands: Sequence[Access], seen: Order) -> float:
        parts = (
            (self.tensors[each.operand].sparsity(each.indices), set(each.indices) & set(seen))
            for each in operands
        )
        return join_size(indices, parts, self.extents)

    def _formats(self, order: Order) -> dict[Access, TensorFormat]:
        formats = {}
        for access in self.sparse:
            tensor, wanted = self.tensors[access.operand], [d for d in order if d in access.indices]
            if is_searchable(tensor) and list(self._stored_order(access)) == wanted:
                formats[access] = self._format(access)
            else:
                dense_root = affords_root(self.extents[wanted[0]], tensor.entries)
                formats[access] = nested_format(access.indices, order, dense_root)
        return formats

    def _over(
        self,
        alternatives: Sequence[Sequence[Access]],
        index: Dimension,
        formats: Mapping[Access, TensorFormat],
        order: Order,
    ) -> tuple[str, ...]:
        """From each alternative, the operand with the fewest children; none if one is dense."""
        before = order[: order.index(index)]

        def children(access: Access) -> tuple[bool, float]:
            above = volume(set(access.indices) & set(before), self.extents)
            entries = self.tensors[access.operand].entries
            level = _level(access, formats[access], index)
            return formats[access].levels[level].branches, entries / max(min(above, entries), 1)

        chosen: dict[str, None] = {}
        for operands in alternatives:
            having = (each for each in operands if index in each.indices)
            stored = [e for e in having if not formats[e].levels[_level(e, formats[e], index)].full]
            if not stored:
                return ()
            if not any(each.operand in chosen for each in stored):
                chosen[min(stored, key=children).operand] = None
        return tuple(chosen)

    def _join(self, walked: Expression, outputs: Order, order: Order) -> Join:
        formats, alternatives = self._formats(order), self._alternatives(walked)
        present = {self.leaders[each] for each in accesses(walked) if each in self.leaders}
        alone = [set(each.indices) for each in self.sparse] == [set(order)] and not self.summed
        loops, tables, work = [], set(), 0.0
        for depth, index in enumerate(order):
            over = self._over(alternatives, index, formats, order)
            having = (each for each in present if index in each.indices)
            levels = {each: _level(each, formats[each], index) for each in having}
            runs = any(formats[e].groups(k) for e, k in levels.items() if e.operand in over)
            loops.append(Loop(index, lookahead=int(runs and not alone), over=over))
            visits = sum(self._visits(each, over, order[: depth + 1]) for each in alternatives)
            work += visits * _VISIT
            for access, k in levels.items():
                if access.operand in over or formats[access].levels[k].full:
                    continue
                entries = self.tensors[access.operand].entries
                if self._suits_table(access, formats[access], k, order, visits):
                    tables.add((access.operand, k))
                    work += (entries + visits) * _VISIT + self.extents[index] * _CLEAR
                else:
                    work += visits * _SEARCH
        changed = {e.operand: formats[e] for e in self.sparse if formats[e] != self._format(e)}
        converting = sum(_conversion_cost(self.tensors[name]) for name in changed)
        entries = min(self._points(walked, order), volume(outputs, self.extents))
        schedule = Schedule(tuple(loops), frozenset(order[:1]), True, frozenset(tables))
        return Join(work + converting, walked, outputs, schedule, changed, work, entries)

    def _visits(self, operands: Sequence[Access], over: Sequence[str], bound: Order) -> float:
        """Of the last loop, whose index only its leaders have a say in."""
        parts = (
            (
                self.tensors[each.operand].sparsity(each.indices),
                set(each.indices) & set(bound if each.operand in over else bound[:-1]),
            )
            for each in operands
        )
        return join_size(bound, parts, self.extents)

    def _suits_table(
        self, access: Access, format: TensorFormat, k: int, order: Order, visits: float
    ) -> bool:
        """Each segment must be written out only once, for many look-ups."""
        axes, entries = format.axes_over(access.indices), self.tensors[access.operand].entries
        if not self.has_workspaces or format.head or format.groups(k) or not k:
            return False
        size = volume(axes[k].dimensions, self.extents)
        worthwhile = entries + size * _CLEAR < visits * _SEARCH * math.log2(entries + 2) / 4
        return order[:k] == axes[:k] and worthwhile and entries < 2**31


def _conversion_cost(tensor: Described) -> float:
    """Each level but the last may take a pass, which moves every coordinate."""
    ndim = len(tensor.shape)
    return tensor.entries * _CONVERT * max(ndim * (ndim - 1) / 2, 1) + _SMALL


def _level(access: Access, format: TensorFormat, index: Dimension) -> int:
    return format.axes_over(access.indices).index(index)
