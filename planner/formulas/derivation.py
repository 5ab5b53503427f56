"""The gradient of a formula with respect to one operand, as formulas."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from ust.codegen.derivatives import adjoints
from ust.codegen.expression import (
    ORIGIN,
    Access,
    Apply,
    Coordinate,
    Expression,
    Extent,
    Reduce,
    Typed,
    accesses,
    nodes,
    rename,
    substitute,
    transform,
)
from ust.codegen.peaks import without_floors
from ust.codegen.slopes import compared, only, op
from ust.formats.axes import Dimension
from ust.formats.dtypes import INT64, DType, accumulator_type, is_half
from ust.formats.format import as_format

from .formula import Formula


class Measure(NamedTuple):
    """An operand that stands for an axis of another: its extent, or its coordinates."""

    access: Access
    operand: str
    axis: int


class Contribution(NamedTuple):
    """A term of a gradient. A dense one has extent 1 along the axes that it does not vary with."""

    formula: Formula
    measures: tuple[Measure, ...]


class Names(NamedTuple):
    """What a gradient calls the operands that it adds to the formula's own."""

    cotangent: str
    result: str
    part: str  # one term of an operand that is stored as a sum

    @classmethod
    def beside(cls, formula: Formula) -> "Names":
        taken = {access.operand for access in _subscripted(formula)}
        return cls(*(next(_unused(stem, taken)) for stem in ("grad", "result", "part")))


def gradient(
    formula: Formula, operand: str, dtype: DType, sparse: Collection[str]
) -> tuple[Contribution, ...]:
    """The terms of a vector-Jacobian product, for an operand of type `dtype`.

    The cotangent has the result's slots. A sparse operand's terms have the operand's.
    """
    assert formula.placement is None, "a placement is undone on the cotangent"
    names, indices = Names.beside(formula), formula.indices
    aligned = replace(formula, value=_aligned(without_floors(formula.value), operand))
    known = dict.fromkeys(_readable_from_result(aligned), Access(names.result, indices))
    cotangent = Access(names.cotangent, indices)
    found = adjoints(aligned.value, formula.dtype, cotangent.free, cotangent, operand, known)
    terms = []
    for access, value in found.values.items():
        if found.dtype.kind == "c" and dtype.kind != "c":
            value = op("real", value)
        if found.dtype != accumulator_type(dtype):
            value = Typed(value, found.dtype)
        terms.append(_contribution(formula, access, value, dtype, operand in sparse))
    return tuple(terms)


def _aligned(value: Expression, operand: str) -> Expression:
    """Reductions read an operand under one set of subscripts if they can, and so share a term."""
    own = [access for access in accesses(value) if access.operand == operand]
    wanted = {old: new for each in own[::-1] for old, new in zip(each.indices, own[0].indices)}

    def renamed(node: Expression) -> Expression:
        for old in node.indices if isinstance(node, Reduce) else ():
            new = wanted.get(old, ORIGIN)
            inner = [each for each in nodes(node) if isinstance(each, Reduce)]
            captured = any(new in each.indices and old in each.value.free for each in inner)
            if new != ORIGIN and new not in node.free and not captured:
                node = rename(node, {old: new})
        return node

    return transform(value, renamed)


def _readable_from_result(formula: Formula) -> Iterator[Expression]:
    """The nodes whose value is the result's, wherever their adjoint is present."""
    if formula.format or formula.like or is_half(formula.dtype):
        return
    node = formula.value
    while isinstance(node, Apply) and node.operator == "mask":
        node = node.operands[1]
    # To find the winner of a max, a sum inside it would have to be repeated to the last bit.
    nested = isinstance(node, Reduce) and any(isinstance(n, Reduce) for n in nodes(node.value))
    if not nested and set(node.free) == set(formula.indices) - {ORIGIN}:
        yield node


def _contribution(
    source: Formula, access: Access, value: Expression, dtype: DType, is_sparse: bool
) -> Contribution:
    axes = {
        index: (each.operand, axis)
        for each in _subscripted(source)
        for axis, index in enumerate(each.indices)
    }
    value = _unshadowed(value, axes)
    spare = _unused("d", set(map(str, axes)))
    indices = list(access.indices)
    for axis, index in enumerate(access.indices):
        if index != ORIGIN and index in access.indices[:axis]:  # only a diagonal was read
            indices[axis] = Dimension(next(spare))
            axes[indices[axis]] = access.operand, axis
            diagonal = compared("eq", Coordinate(index), Coordinate(indices[axis]), INT64)
            value = op("mul", value, only(diagonal))
    if is_sparse:
        formula = Formula(value, tuple(indices), dtype, like=Access(access.operand, tuple(indices)))
    else:
        varying = tuple(index if index in value.free else ORIGIN for index in indices)
        formula = Formula(value, varying, dtype, as_format("dense", len(indices)))
    return _measured(formula, axes, {each.operand for each in _subscripted(source)})


def _unshadowed(value: Expression, axes: dict[Dimension, tuple[str, int]]) -> Expression:
    """An adjoint reads a reduction under the very index that it binds. New names join `axes`."""

    def renamed(node: Expression) -> Expression:
        if not isinstance(node, Reduce):
            return node
        size = sum(isinstance(each, Reduce) for each in nodes(node))  # which grows outwards
        names = {
            index: Dimension(next(_unused(f"{index}_{size}_", taken))) for index in node.indices
        }
        axes.update({new: axes[old] for old, new in names.items()})
        return rename(node, names)

    taken = set(map(str, axes))
    return transform(value, renamed)


def _measured(
    formula: Formula, axes: dict[Dimension, tuple[str, int]], taken: set[str]
) -> Contribution:
    """An index gets its extent from an operand, and the gradient may not read any that has it."""
    subscripts = {index for access in _subscripted(formula) for index in access.indices}
    names, measures = _unused("axis", taken), {}
    for node in nodes(formula.value):
        if isinstance(node, Coordinate | Extent) and node.index not in subscripts:
            stand_in = Access(next(names), node.free, immediate=isinstance(node, Extent))
            measures[node] = Measure(stand_in, *axes[node.index])
    value = substitute(formula.value, {node: each.access for node, each in measures.items()})
    return Contribution(replace(formula, value=value), tuple(measures.values()))


def _subscripted(formula: Formula) -> list[Access]:
    return [*accesses(formula.value), *filter(None, [formula.like])]


def _unused(stem: str, taken: Collection[str]) -> Iterator[str]:
    return (name for n in count() if (name := f"{stem}{n}") not in taken)
