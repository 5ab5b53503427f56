"""Formulas and plans, run slowly on small operands in any arithmetic."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, Protocol

import numpy as np

from ust.codegen import expression as notation
from ust.codegen.expression import ORIGIN, Access, Apply, Expression, Literal, Reduce, Reducer
from ust.codegen.kernel.operators import OPERATORS, converted
from ust.codegen.support import is_sparse, present_where
from ust.formats.axes import Dimension
from ust.formats.dtypes import BOOL, Array, DType, accumulator_type, double_type

from .algebra import Cancelling
from .program import Program, domain_of, shape_of, size_of
from .sgraph import Kernel, SGraph

_TRUE: Any = np.True_
_FLOAT = np.dtype(np.float64)


class Arithmetic(Protocol):
    """Its numbers are the elements of NumPy arrays."""

    def number(self, values: Array, dtype: DType) -> Array:
        """Ordinary numbers as its own."""

    def cast(self, values: Array, dtype: DType) -> Array: ...

    def truth(self, values: Array) -> Array: ...

    def apply(self, operator: str, operands: Sequence[Array], dtype: DType) -> Array: ...

    def reduce(self, reducer: Reducer, values: Array, present: Array, dtype: DType) -> Array:
        """Along the last axis."""

    def junk(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """What memory holds before it is written."""


class Reals:
    """NumPy's arithmetic, in the program's own types or with every float widened."""

    def __init__(self, wide: bool) -> None:
        self.wide = wide

    def cast(self, values: Array, dtype: DType) -> Array:
        return converted(np.asarray(values), double_type(dtype) if self.wide else dtype)

    number = cast

    def truth(self, values: Array) -> Array:
        return values != 0

    def apply(self, operator: str, operands: Sequence[Array], dtype: DType) -> Array:
        return self.cast(OPERATORS[operator].function(*operands), dtype)

    def reduce(self, reducer: Reducer, values: Array, present: Array, dtype: DType) -> Array:
        assert isinstance(reducer.combine, Apply)
        start = reducer.identity.value
        identity = self.cast(np.array(start.real > 0 if dtype == BOOL else start), dtype)
        combine: Any = OPERATORS[reducer.combine.operator].function
        return self.cast(combine.reduce(np.where(present, values, identity), axis=-1), dtype)

    def junk(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.cast(np.full(shape, np.nan), dtype)


class Operand(NamedTuple):
    values: Array  # dense, and zero where there is no entry
    stored: Array | None = None


class _Value(NamedTuple):
    """Its arrays have an axis for each of its expression's free indices."""

    values: Array
    present: Array


class Interpreter:
    def __init__(
        self, arithmetic: Arithmetic, operands: Mapping[str, Operand], extents: Mapping[str, int]
    ) -> None:
        self.arithmetic, self.extents, self.operands = arithmetic, extents, dict(operands)
        for domain, extent in extents.items():
            size = arithmetic.number(np.array(extent), np.dtype(np.int64))
            self.operands[size_of(domain).operand] = Operand(size)
        self._window: Mapping[Dimension, slice] = {}
        self._known: dict[tuple[Expression, DType], _Value] = {}

    def results(self, program: Program) -> list[Array]:
        """Of the program as it is written."""
        return [self.array(x.value, x.output.indices, x.dtype) for x in program.results]

    def run(self, graph: SGraph, program: Program, tile: int) -> list[Array]:
        """The results of a plan. No tile sees what another has left in a workspace."""
        for kernel in graph.kernels:
            self._allocate(kernel, everything=True)
            for window in self._windows(kernel, tile):
                self._window = window
                self._allocate(kernel, everything=False)
                for step in kernel.steps:
                    output, self._known = step.assignment.output, {}
                    values, stored = self.operands[step.name]
                    new = self.array(step.assignment.value, output.indices, step.stored_as)
                    place = tuple(self._window.get(index, slice(None)) for index in output.indices)
                    values[place] = new if stored is None else self._kept(stored[place], new)
            self._allocate(kernel, everything=False)
        self._window, self._known = {}, {}
        return [self.operands[each.output.operand].values for each in program.results]

    def _windows(self, kernel: Kernel, tile: int) -> Iterator[dict[Dimension, slice]]:
        starts = (range(0, self.extents[domain_of(index)], tile) for index in kernel.tiled)
        for corner in product(*starts):
            yield {index: slice(at, at + tile) for index, at in zip(kernel.tiled, corner)}

    def _allocate(self, kernel: Kernel, everything: bool) -> None:
        for step in kernel.steps:
            if everything or step.name in kernel.local:
                output, pattern, stored = step.assignment.output, step.assignment.pattern, None
                shape = shape_of(output, self.extents)
                if pattern is not None:
                    whole = Interpreter(self.arithmetic, self.operands, self.extents)
                    present = whole._at(pattern, BOOL).present
                    stored = np.broadcast_to(_aligned(present, pattern.free, output.indices), shape)
                junk = self.arithmetic.junk(shape, step.stored_as)
                self.operands[step.name] = Operand(junk, stored)

    def array(self, value: Expression, indices: Sequence[Dimension], dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            found = self.arithmetic.cast(self._at(value, accumulator_type(dtype)).values, dtype)
        return np.broadcast_to(_aligned(found, value.free, indices), self._shape(indices))

    def _range(self, index: Dimension) -> Array:
        whole = np.arange(1 if index == ORIGIN else self.extents[domain_of(index)])
        return whole[self._window.get(index, slice(None))]

    def _shape(self, indices: Sequence[Dimension]) -> tuple[int, ...]:
        return tuple(len(self._range(index)) for index in indices)

    def _kept(self, present: Array, values: Array) -> Array:
        return np.where(present, values, np.zeros((), values.dtype))

    def _at(self, node: Expression, dtype: DType) -> _Value:
        if (node, dtype) not in self._known:
            values, present = self._evaluate(node, dtype)
            values = np.asarray(values) if present is _TRUE else self._kept(present, values)
            self._known[node, dtype] = _Value(values, present)
        return self._known[node, dtype]

    def _part(self, node: Expression, dtype: DType, indices: Sequence[Dimension]) -> _Value:
        return _Value(*(_aligned(each, node.free, indices) for each in self._at(node, dtype)))

    def _evaluate(self, node: Expression, dtype: DType) -> tuple[Array, Array]:
        arithmetic, free = self.arithmetic, node.free
        match node:
            case Access(operand, indices):
                values, stored = self.operands[operand]
                place = tuple(
                    _aligned(self._range(x), (x,), (*free, ORIGIN))[..., 0] for x in indices
                )
                present = _TRUE if stored is None else np.asarray(stored[place])
                return arithmetic.cast(np.asarray(values[place]), dtype), present
            case Literal(value):
                return arithmetic.number(np.array(value), dtype), _TRUE
            case notation.Coordinate(index):
                return arithmetic.number(self._range(index), dtype), _TRUE
            case notation.Typed(value, inner):
                values, present = self._at(value, accumulator_type(inner))
                return arithmetic.cast(arithmetic.cast(values, inner), dtype), present
            case notation.Stored(value):
                present = self._at(value, BOOL if isinstance(value, Access) else _FLOAT).present
                return arithmetic.number(np.asarray(present), dtype), present
            case Cancelling(terms):
                return self._part(notation.joined("add", terms), dtype, free)
            case Reduce():
                return self._reduce(node, dtype)
        assert isinstance(node, Apply)
        operator = node.operator
        parts = [self._part(*each, free) for each in notation.typed_children(node, dtype)]
        numbers, presences = zip(*parts)
        if operator == "mask":
            return numbers[1], np.asarray(arithmetic.truth(numbers[0]))
        if operator == "select":
            return np.where(arithmetic.truth(numbers[0]), numbers[1], numbers[2]), _TRUE
        return arithmetic.apply(operator, numbers, dtype), present_where(operator, presences)

    def _reduce(self, node: Reduce, dtype: DType) -> tuple[Array, Array]:
        indices, kept = (*node.free, *node.indices), self._shape(node.free)
        values, present = (
            np.broadcast_to(each, self._shape(indices)).reshape(*kept, -1)
            for each in self._part(node.value, dtype, indices)
        )
        sparse = [name for name, operand in self.operands.items() if operand.stored is not None]
        stays_sparse = is_sparse(node.value, node.free, sparse)
        total = self.arithmetic.reduce(node.reducer, values, present, dtype)
        return total, np.asarray(present.any(axis=-1)) if stays_sparse else _TRUE


def _aligned(array: Array, own: Sequence[Dimension], wanted: Sequence[Dimension]) -> Array:
    """With an axis for each wanted index, of length 1 where the array does not vary."""
    if not array.ndim or own == wanted:
        return array
    moved = array.transpose([own.index(index) for index in wanted if index in own])
    return moved[tuple(slice(None) if index in own else None for index in wanted)]
