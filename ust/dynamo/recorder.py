"""Deciding which values are stored, and how: the rest is computed where it is used."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ust.codegen.expression import Expression, Reduce, Reducer, nodes
from ust.codegen.target import host
from ust.formats.dtypes import DType
from ust.planner import memory

from .regions import is_costly
from .values import Form, Index, Value, Weight, Window, digits, size, substituted

# Bounds on a region, within which a search is quick.
_MOST_NODES, _MOST_REDUCTIONS = 96, 8


class Statement(NamedTuple):
    output: Window
    value: Expression


class Recorder:
    """`temporaries` has the bytes of each memory that it has made."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.temporaries: dict[str, int] = {}
        self._by_feature: dict[Value, Value] = {}

    def write(self, destination: Value, x: Value) -> Value:
        """Into memory whose axes have one digit each. It gives what is then there."""
        pairs = zip(destination.axes, x.axes, strict=True)
        there = destination.along({axis[0]: Form.of(own) for axis, own in pairs if axis})
        assert isinstance(there.expression, Window)
        self.statements.append(Statement(there.expression, x.expression))
        return destination

    def empty(self, shape: Sequence[int], dtype: DType, order: Sequence[int], pad: bool) -> Value:
        layout = memory.padded_layout(shape, dtype, order, host().lanes(dtype) if pad else 1)
        self.temporaries[name := f"temporary{len(self.temporaries)}"] = memory.span(layout)
        strides = [stride // dtype.itemsize for stride in layout.strides]
        return Value.in_memory(name, shape, strides, dtype)

    def like(self, x: Value, shape: Sequence[int]) -> Value:
        """Memory of another shape, with its axes in the order of what `x` reads."""
        steps = _steps(x)
        strides = [steps.get(axis[-1], np.inf) if axis else np.inf for axis in x.axes]
        order = sorted(range(len(shape)), key=lambda n: (shape[n] > 1, -strides[n]))
        return self.empty(shape, x.dtype, order, pad=False)

    def stored(self, x: Value) -> Value:
        """In the order of the largest thing that it reads."""
        if isinstance(x.expression, Window):
            return x
        steps = _steps(x)
        order = sorted(x.indices, key=lambda index: -steps.get(index, np.inf))
        features = x.axes[-1] if x.axes else ()
        if features and (x.pinned >= set(features) or (*order[: len(features)],) == features):
            return self.by_feature(x)
        single = x.grouped([[index] for index in x.indices])
        places = [x.indices.index(index) for index in order]
        flat = self.write(self.empty(single.shape, x.dtype, places, pad=False), single)
        return self.reshaped(flat, x.shape).compact()

    def by_feature(self, x: Value) -> Value:
        """Stored with its last axis outermost, so that a sparse product has vectors of tokens."""
        if x not in self._by_feature:
            *leading, features = x.axes
            matrix = x.grouped([[index for axis in leading for index in axis], features]).compact()
            window, (tokens, features) = matrix.expression, matrix.axes
            is_matrix = isinstance(window, Window) and len(features) < 2 and len(tokens) < 2
            if not (is_matrix and window.indices == (*features, *tokens)):  # type: ignore[attr-defined]
                order = [1, 0] if tokens else [0, 1]
                matrix = self.write(self.empty(matrix.shape, x.dtype, order, pad=True), matrix)
            self._by_feature[x] = self.reshaped(matrix, x.shape)
        return self._by_feature[x]

    def flattened(self, x: Value) -> Value:
        """In C order, with one digit for each axis."""
        return self.write(self.empty(x.shape, x.dtype, range(len(x.shape)), pad=False), x)

    def shared(self, x: Value) -> Value:
        """For several uses: stored, unless computing it again costs less."""
        is_cheap = not (is_costly(x.expression) or any(x.having(Reduce)))
        return x if is_cheap and len(list(x.having(Window))) < 2 else self.stored(x)

    def bounded(self, x: Value) -> Value:
        parts = list(nodes(x.expression))
        reductions = sum(isinstance(node, Reduce) for node in parts)
        return self.stored(x) if len(parts) > _MOST_NODES or reductions > _MOST_REDUCTIONS else x

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        if found := x.reshaped(shape) or x.grouped([x.indices]).compact().reshaped(shape):
            return found
        return self.reshaped(self.stored(x) if x.pinned else self.flattened(x), shape)

    def sliced(self, x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
        if count == x.shape[axis]:
            return x
        x = (self.stored(x) if x.pinned & set(x.axes[axis]) else x).compact()
        x = self.flattened(x) if len(x.axes[axis]) > 1 else x
        return x.along({x.axes[axis][0]: Form.of(digits(count), step, start)})

    def aligned(self, values: Sequence[Value]) -> list[Value]:
        """Broadcast to one shape, with the same digits."""
        shape = np.broadcast_shapes(*(x.shape for x in values))
        values = [x.grouped([()] * (len(shape) - len(x.axes)) + [*x.axes]) for x in values]
        values = [x.compact() for x in values]
        # The place values of each axis's digits, which must all divide one another.
        places = [
            sorted({1, *(size(axis[n:]) for axis in axes for n in range(len(axis)))}, reverse=True)
            for axes in zip(*(x.axes for x in values))
        ]
        if any(high % low for each in places for high, low in pairwise(each)):
            return self.aligned([self.flattened(x) if x.indices else x for x in values])
        common = [digits(*(high // low for high, low in pairwise(each))) for each in places]
        return [self._over(x, common) for x in values]

    def _over(self, x: Value, axes: Sequence[Sequence[Index]]) -> Value:
        wanted = [index for own, axis in zip(x.axes, axes) if own for index in axis]
        split = self.reshaped(x, [index.extent for index in wanted])
        forms = {own: Form.of([new]) for (own,), new in zip(split.axes, wanted)}
        return Value(substituted(split.expression, forms), (), x.dtype).grouped(axes)

    def reduced(self, x: Value, axes: Sequence[int], reducer: Reducer) -> Value:
        """Over axes that are kept with extent 1."""
        read = {index for each in x.having(Window) for index in each.indices}
        if any(x.having(Weight)) or not read.issuperset(d for n in axes for d in x.axes[n]):
            # Only memory can give a loop its extent.
            return self.reduced(self.stored(x) if x.pinned else self.flattened(x), axes, reducer)
        x = x.along({d: Form.of(digits(d.extent)) for n in axes for d in x.axes[n]})
        bound = tuple(index for n in axes for index in x.axes[n])
        kept = tuple(() if n in axes else axis for n, axis in enumerate(x.axes))
        return Value(Reduce(x.expression, bound, reducer) if bound else x.expression, kept, x.dtype)


def _steps(x: Value) -> dict[Index, int]:
    """The strides of the memory that has most of the value's indices."""
    own = set(x.indices)
    widest = max(x.having(Window), key=lambda e: size([*own & {*e.indices}]), default=None)
    return widest.steps if widest else {}
