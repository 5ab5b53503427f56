"""A formula as steps, each of which is one kernel, one conversion or one call to BLAS.

Here its subscripts are made plain and its result is given the shape and format that were asked for.
`nesting` orders what lies between.
"""

from collections.abc import Mapping
from itertools import count
from typing import NamedTuple

from ust.codegen.expression import (
    ORIGIN,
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
    substitute,
)
from ust.formats.axes import Dimension
from ust.formats.dtypes import INT64, accumulator_type

from .formula import Formula, Placement
from .nesting import Nesting
from .steps import Described, Request, Step
from .tensors import Tensors
from .terms import with_bare_presence, without_idle_casts


class Decomposed(NamedTuple):
    steps: list[Step]
    result: str
    # An early sum holds zero where it has no terms, which a later factor can turn into NaN. If the
    # result has a NaN, `exact` steps must compute it again.
    fills_gaps: bool


def decompose(
    formula: Formula,
    operands: Mapping[str, Described],
    on_gpu: bool,
    deterministic: bool,
    exact: bool = False,
) -> Decomposed:
    nesting = Nesting(Tensors(operands), on_gpu, deterministic, exact)
    result = _Decomposition(formula, nesting).result()
    return Decomposed(nesting.tensors.steps, result.operand, nesting.fills_gaps)


class _Decomposition:
    def __init__(self, formula: Formula, nesting: Nesting) -> None:
        self.formula, self.tensors, self.compute = formula, nesting.tensors, nesting.compute
        self.extents = self.tensors.extents(formula.value, *filter(None, [formula.like]))
        self.fresh = (Dimension(f"also{n}") for n in count())

    def result(self) -> Access:
        formula, tensors, value = self.formula, self.tensors, self._value()
        if formula.like is not None:
            return self._like(value, formula.like)
        request = self._request(value)
        result = self.compute(value, request)
        if not request.placement and request.indices != formula.indices:
            result = tensors.alias(result, formula.indices)
        found, wanted = tensors[result].format, formula.format
        if wanted is None or (request.is_asked_dense and found is None):
            return result
        if found and wanted in (found, found.without_widths):
            return result
        return tensors.convert(result, wanted, formula.dtype, final=True)

    def _value(self) -> Expression:
        tensors, value, dtype = self.tensors, self.formula.value, self.formula.dtype
        sizes = (node for node in nodes(value) if isinstance(node, Extent))
        value = substitute(value, {e: tensors.constant(self.extents[e.index]) for e in sizes})
        while isinstance(value, Typed) and value.dtype == dtype:
            value = value.value  # storing rounds it
        value = without_idle_casts(value, accumulator_type(dtype), lambda each: tensors[each].dtype)
        value = substitute(value, {each: self._plain(each) for each in accesses(value)})
        return with_bare_presence(value)

    def _request(self, value: Expression) -> Request:
        formula, placement = self.formula, self.formula.placement
        indices = tuple(index for index in formula.indices if index != ORIGIN)
        asked = formula.format is not None and formula.format.is_strided and not placement
        dense = asked or self.tensors.is_everywhere(value) or not indices
        if not dense and indices != formula.indices and not placement:
            places = (Literal(0) if d == ORIGIN else Coordinate(d) for d in formula.indices)
            shape = (1 if d == ORIGIN else self.extents[d] for d in formula.indices)
            placement = Placement(tuple(places), tuple(shape), ordered=True)
        return Request(indices, formula.dtype, dense, formula.prunes, placement, formula.format)

    def _plain(self, access: Access) -> Access:
        """An access with no `ORIGIN` and no index twice, of an array or a truly sparse tensor."""
        tensors, format = self.tensors, self.tensors[access].format
        if format and not format.is_sparse:
            access, format = tensors.densify(access, asked=True), None
        if access.indices == access.free:
            return access
        if format is None:
            return tensors.alias(access, access.free)
        spread, condition = self._spread(access)
        extra = tuple(index for index in spread.indices if index not in access.free)
        request = Request(access.free, tensors[access].dtype, not access.free, prunes=True)
        return self.compute(Reduce(masked(condition, spread), extra), request)

    def _spread(self, access: Access) -> tuple[Access, Expression]:
        """The access with an index of its own for each axis, and where it reads what that does."""
        indices: list[Dimension] = []
        ties: list[Expression] = []
        for index in access.indices:
            indices.append(next(self.fresh) if index in (ORIGIN, *indices) else index)
            if index not in (ORIGIN, indices[-1]):
                ties.append(Typed(Apply("eq", (Coordinate(index), Coordinate(indices[-1]))), INT64))
        spread = Access(access.operand, tuple(indices))
        return spread, joined("and", [Stored(spread), *ties])

    def _like(self, value: Expression, like: Access) -> Access:
        tensors, (slots, condition) = self.tensors, self._spread(like)
        if not tensors.format(slots).is_unique:  # each slot reads the sum of its twins
            leaders = tensors.leaders(slots, value)
            own = [each for each in accesses(value) if leaders.get(each) == slots]
            present = {Stored(each): Stored(slots) for each in own}
            value = substitute(value, present | {each: tensors.canonical(each) for each in own})
        request = Request(slots.indices, self.formula.dtype, dense=False, like=slots)
        return self.compute(masked(condition, value), request)
