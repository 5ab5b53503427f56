"""Arrays that are not computed yet, and that can be reshaped, sliced and broadcast for nothing.

An axis is a number whose digits are indices, and memory is read at an offset plus a stride for each
index. So a view only regroups indices, or puts a sum of new ones in an old one's place.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import Any, NamedTuple

from ust.codegen.expression import (
    Access,
    Apply,
    Coordinate,
    Expression,
    Literal,
    Reduce,
    Typed,
    joined,
    nodes,
    transform,
)
from ust.formats.axes import Dimension
from ust.formats.dtypes import INT64, DType
from ust.formats.storage import Storage
from ust.planner.problem import Hints

_numbers = count()


@dataclass(frozen=True, repr=False, eq=False)
class Index(Dimension):
    extent: int


def digits(*extents: int) -> tuple[Index, ...]:
    """New indices, for those of the extents that are not 1."""
    return tuple(Index(f"x{next(_numbers)}", extent) for extent in extents if extent != 1)


def size(indices: Sequence[Any]) -> int:
    return math.prod(index.extent for index in indices)


@dataclass(frozen=True, eq=False, kw_only=True)
class Window(Access):
    """Elements of the flat memory `operand`."""

    dtype: DType
    offset: int = 0
    strides: tuple[int, ...] = ()

    __match_args__ = "operand", "indices", "offset", "strides"  # what equality looks at

    @property
    def steps(self) -> dict[Any, int]:
        return dict(zip(self.indices, self.strides))

    def at(self, steps: Mapping[Any, int], offset: int) -> Window:
        """With its slowest index first."""
        order = sorted(filter(steps.get, steps), key=lambda index: -steps[index])
        strides = tuple(steps[index] for index in order)
        return replace(self, indices=tuple(order), strides=strides, offset=offset)


@dataclass(frozen=True, eq=False, kw_only=True)
class Weight(Access):
    """A sparse matrix, with its values in the memory `operand`. Its indices are only renamed."""

    storage: Storage
    hints: Hints
    identity: object  # equal for equal slots
    offset: int = 0

    __match_args__ = "operand", "indices", "offset", "identity"


class Form(NamedTuple):
    """`offset`, plus each index times its factor."""

    factors: Mapping[Index, int]
    offset: int = 0

    @classmethod
    def of(cls, indices: Sequence[Index], step: int = 1, offset: int = 0) -> Form:
        """The number with these digits, times a step."""
        return cls({d: step * size(indices[n + 1 :]) for n, d in enumerate(indices)}, offset)

    @property
    def expression(self) -> Expression:
        terms: list[Expression] = [
            Coordinate(d) if factor == 1 else Apply("mul", (Coordinate(d), Literal(factor)))
            for d, factor in self.factors.items()
        ]
        terms += [Literal(self.offset)] * (bool(self.offset) or not terms)
        return Typed(joined("add", terms), INT64)


def substituted(expression: Expression, forms: Mapping[Any, Form]) -> Expression:
    """With each form in its index's place, all at once."""

    def form(index: Any) -> Form:
        return forms.get(index) or Form({index: 1})

    def rule(node: Expression) -> Expression:
        match node:
            case Window() if not forms.keys().isdisjoint(node.indices):
                steps, offset = dict[Index, int](), node.offset
                for index, stride in node.steps.items():
                    factors, start = form(index)
                    steps |= {d: steps.get(d, 0) + stride * n for d, n in factors.items()}
                    offset += stride * start
                return node.at(steps, offset)
            case Weight() | Reduce() if not forms.keys().isdisjoint(node.indices):
                return replace(
                    node, indices=tuple(d for e in node.indices for d in form(e).factors)
                )
            case Coordinate(index) if index in forms:
                return forms[index].expression
            case Typed(Typed() as inner, dtype) if inner.dtype == dtype:
                return inner
        return node

    return transform(expression, rule) if forms else expression


def merging(expressions: Sequence[Expression], slow: Any, fast: Any) -> dict[Index, Form]:
    """Forms that make two indices one, if all memory is laid out for that; else none."""
    for node in (node for each in expressions for node in nodes(each)):
        match node:
            case Window():
                steps = node.steps
                fits = steps.get(slow, 0) == steps.get(fast, 0) * fast.extent
            case Reduce():
                fits = (slow in node.indices) == (fast in node.indices)
            case Weight() | Coordinate():
                fits = slow not in node.free and fast not in node.free
            case _:
                fits = True
        if not fits:
            return {}
    return {slow: Form({}), fast: Form.of(digits(slow.extent * fast.extent))}


@dataclass(frozen=True, eq=False)
class Value:
    """`expression`, evaluated in `dtype`. Each axis has its digits, and none if its extent is 1."""

    expression: Expression
    axes: tuple[tuple[Index, ...], ...]
    dtype: DType

    @classmethod
    def in_memory(
        cls, name: str, shape: Sequence[int], strides: Sequence[int], dtype: DType
    ) -> Value:
        axes = tuple(map(digits, shape))
        steps = {index: stride for axis, stride in zip(axes, strides) for index in axis}
        return cls(Window(name, dtype=dtype).at(steps, 0), axes, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size, self.axes))

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(index for axis in self.axes for index in axis)

    @property
    def pinned(self) -> set[Dimension]:
        """The indices of sparse matrices."""
        return {index for each in self.having(Weight) for index in each.indices}

    def having(self, kind: type) -> Iterator[Any]:
        return (node for node in nodes(self.expression) if isinstance(node, kind))

    def along(self, forms: Mapping[Index, Form]) -> Value:
        """With the indices of each form as digits, in the place of the one that it stands for."""
        axes = tuple(
            tuple(d for each in axis for d in (forms[each].factors if each in forms else [each]))
            for axis in self.axes
        )
        return Value(substituted(self.expression, forms), axes, self.dtype)

    def grouped(self, axes: Sequence[Sequence[Index]]) -> Value:
        return replace(self, axes=tuple(map(tuple, axes)))

    def compact(self) -> Value:
        """With as few digits in each axis as its memory allows."""
        for pair in (pair for axis in self.axes for pair in pairwise(axis)):
            if forms := merging([self.expression], *pair):
                return self.along(forms).compact()
        return self

    def reshaped(self, shape: Sequence[int]) -> Value | None:
        """Unless an axis would end inside a digit that cannot be split there."""
        waiting, axes, forms = list(self.indices), [], {}
        for extent in shape:
            axis: list[Index] = []
            while (needed := extent // size(axis)) > 1:
                index = waiting.pop(0)
                if needed % index.extent:
                    if index.extent % needed or index in self.pinned:
                        return None
                    high, low = digits(needed, index.extent // needed)
                    forms[index], index = Form.of([high, low]), high
                    waiting.insert(0, low)
                axis.append(index)
            axes.append(tuple(axis))
        expression = self.expression
        for index, form in forms.items():  # in turn, since a part may have been split again
            expression = substituted(expression, {index: form})
        return Value(expression, tuple(axes), self.dtype)

    def expanded(self, shape: Sequence[int]) -> Value:
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        return self.grouped([axis or digits(extent) for axis, extent in zip(axes, shape)])
