"""What any formula means, computed slowly with dense NumPy. It shares no code with the planner."""

import functools
import math
from typing import NamedTuple

import numpy as np

import ust
from ust.codegen import expression as e
from ust.codegen.kernel.operators import OPERATORS, converted
from ust.codegen.support import NEEDS_ALL, NEEDS_ANY, NEEDS_FIRST, is_sparse
from ust.formats.dtypes import BOOL, INT64, accumulator_type


class Result(NamedTuple):
    values: np.ndarray  # zero where absent
    present: np.ndarray  # what a reduction takes, and what a result that prunes stores
    pattern: np.ndarray  # the same if every condition of a mask were true wherever it is present


def entries(operand):
    """Dense values, and where they are stored, which is None for a dense operand."""
    tensor = ust.asarray(operand).to("cpu")
    if tensor.format.is_strided:
        return tensor.to_numpy(), None
    listed, stored = tensor.convert("coo"), np.zeros(tensor.shape, bool)
    stored[tuple(listed.crd(k) for k in range(tensor.ndim))] = True
    return tensor.to_numpy(), stored


def reference(formula, operands):
    """Every array in between has an axis for each index, so keep the extents small."""
    evaluator = _Evaluator(formula.value, operands)
    with np.errstate(all="ignore"):
        result = evaluator.typed(formula.value, formula.dtype)
        result = Result(*(evaluator.arranged(each, formula.indices) for each in result))
        if formula.like is not None:
            slots = evaluator.arranged(evaluator.at(formula.like, BOOL).present, formula.indices)
            result = Result(np.where(slots, result.values, formula.dtype.type(0)), slots, slots)
        return result if formula.placement is None else _placed(result, formula, evaluator)


def _placed(result, formula, evaluator):
    kept = result.present if formula.prunes else result.pattern
    places = tuple(
        evaluator.arranged(evaluator.at(each, INT64).values, formula.indices)[kept]
        for each in formula.placement.coordinates
    )
    moved = [np.zeros(formula.placement.shape, each.dtype) for each in result]
    for new, old in zip(moved, result):
        new[places] = old[kept]
    return Result(*moved)


class _Evaluator:
    def __init__(self, root, operands):
        self.arrays = {name: entries(value) for name, value in operands.items()}
        self.sparse = {name for name, (_, stored) in self.arrays.items() if stored is not None}
        self.extents = {}
        for access in e.accesses(root):
            for index, size in zip(
                access.indices, self.arrays[access.operand][0].shape, strict=True
            ):
                assert self.extents.setdefault(index, size) == size, f"{index} has two extents"
        assert self.extents.pop(e.ORIGIN, 1) == 1
        self.axes = list(self.extents)
        self.true = np.ones([1] * len(self.axes), bool)
        self.at, self.presence = functools.cache(self._at), functools.cache(self.presence)

    def coordinate(self, index):
        shape = [size if each == index else 1 for each, size in self.extents.items()]
        return np.arange(math.prod(shape)).reshape(shape)

    def spread(self, array, indices):
        shape = [self.extents[x] if x in indices else n for x, n in zip(self.axes, array.shape)]
        return np.broadcast_to(array, shape)

    def arranged(self, array, indices):
        kept = [self.axes.index(index) for index in indices if index != e.ORIGIN]
        moved = np.moveaxis(self.spread(array, indices), kept, range(len(kept)))
        return moved.reshape([self.extents.get(index, 1) for index in indices]).copy()

    def typed(self, node, dtype):
        result = self.at(node, accumulator_type(dtype))
        return result._replace(values=converted(result.values, dtype))

    def _at(self, node, dtype):
        present, pattern = self.presence(node)
        values = converted(np.asarray(self._values(node, dtype)), dtype)
        return Result(np.where(present, values, dtype.type(0)), present, pattern)

    def _values(self, node, dtype):
        match node:
            case e.Access(operand, indices):
                return self.arrays[operand][0][tuple(map(self.coordinate, indices))]
            case e.Literal(value):
                return _literal(value, dtype)
            case e.Coordinate(index):
                return self.coordinate(index)
            case e.Extent(index):
                return self.extents[index]
            case e.Typed(value, own):
                return self.typed(value, own).values
            case e.Stored():
                return True
            case e.Reduce():
                return self._reduce(node, dtype)
            case e.Apply("mask", (_, value)):
                return self.at(value, dtype).values
        types = [BOOL if node.operator == "select" else dtype, dtype, dtype]
        parts = (self.at(each, own).values for each, own in zip(node.operands, types))
        return OPERATORS[node.operator].function(*parts)

    def presence(self, node):
        """It has no type, and depends on no values but the conditions of masks."""
        match node:
            case e.Typed(value) | e.Stored(value):
                return self.presence(value)
            case e.Apply("mask", (condition, _)):
                test = self.at(condition, BOOL)
                return test.values, test.pattern
            case e.Apply(operator, operands):
                return [self._combined(operator, x) for x in zip(*map(self.presence, operands))]
            case e.Reduce(term, indices) if is_sparse(term, node.free, self.sparse):
                axes = tuple(map(self.axes.index, indices))
                return [
                    self.spread(x, indices).any(axes, keepdims=True) for x in self.presence(term)
                ]
            case e.Access(operand, indices) if operand in self.sparse:
                return [self.arrays[operand][1][tuple(map(self.coordinate, indices))]] * 2
        return self.true, self.true

    def _combined(self, operator, masks):
        if operator in NEEDS_FIRST:
            return masks[0]
        if operator in NEEDS_ALL | NEEDS_ANY:
            return functools.reduce(
                np.logical_and if operator in NEEDS_ALL else np.logical_or, masks
            )
        return self.true

    def _reduce(self, node, dtype):
        axes = tuple(self.axes.index(index) for index in node.indices)
        values, present, _ = (self.spread(x, node.indices) for x in self.at(node.value, dtype))
        values, present = np.broadcast_arrays(values, present)
        total = _literal(node.reducer.identity.value, dtype)
        for point in np.ndindex(*(values.shape[axis] for axis in axes)):
            at = [slice(None)] * values.ndim
            for axis, n in zip(axes, point):
                at[axis] = slice(n, n + 1)
            combined = _combine(node.reducer.combine, total, values[tuple(at)], dtype)
            total = np.where(present[tuple(at)], combined, total)
        return total


def _literal(value, dtype):
    if dtype == BOOL and value in (math.inf, -math.inf):
        return np.array(value > 0)
    return converted(np.array(value), dtype)  # which saturates


def _combine(node, left, right, dtype):
    match node:
        case e.Access():
            values = left if node == e.LEFT else right
        case e.Literal(value):
            values = _literal(value, dtype)
        case e.Typed(value, own):
            values = _combine(value, left, right, own)
        case e.Apply(operator, operands):
            types = [BOOL if operator == "select" else dtype, dtype, dtype]
            parts = (_combine(each, left, right, own) for each, own in zip(operands, types))
            values = OPERATORS[operator].function(*parts)
    return converted(np.asarray(values), dtype)
