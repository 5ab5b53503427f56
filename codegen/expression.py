"""Index notation: what to compute, with nothing about how.

An expression is computed in the type of its surroundings, to which every operand and every
operator's result is cast. `Typed` changes that type for one part, and a condition's is bool.

At each point an expression is present or absent, as `support.py` works out. An absent one counts as
zero, except that a reduction skips it and a sparse result does not store it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ust.formats.axes import Dimension
from ust.formats.dtypes import BOOL, DType, accumulator_type

from .kernel.text import SYMBOLS

# As a subscript, the only element along an axis of extent 1. In a result, such an axis.
ORIGIN = Dimension("_")


class Expression:
    """Nodes are values. They remember their hash, since a large expression shares its parts."""

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return type(self), *(getattr(self, name) for name in self.__match_args__)  # type: ignore[attr-defined]

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Expression) and self._hash == other._hash and self._key == other._key
        )

    @property
    def children(self) -> tuple[Expression, ...]:
        return ()

    def with_children(self, children: tuple[Expression, ...]) -> Expression:
        return self

    @cached_property
    def free(self) -> tuple[Dimension, ...]:
        """The indices that the value varies with, in order of appearance."""
        return tuple(dict.fromkeys(index for child in self.children for index in child.free))


@dataclass(frozen=True, eq=False)
class Access(Expression):
    operand: str
    indices: tuple[Dimension, ...] = ()
    immediate: bool = False  # a number that the caller holds, such as alpha

    @cached_property
    def free(self) -> tuple[Dimension, ...]:
        return tuple(dict.fromkeys(index for index in self.indices if index != ORIGIN))

    def __str__(self) -> str:
        return self.operand + (f"[{', '.join(map(str, self.indices))}]" if self.indices else "")


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    """In an integer type or bool, an infinity stands for the largest or the smallest value."""

    value: complex

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return Literal, repr(self.value)  # which tells the zeros apart, and makes NaN equal NaN

    def __str__(self) -> str:
        return str(self.value)


@dataclass(frozen=True, eq=False)
class Coordinate(Expression):
    """The value of an index."""

    index: Dimension

    @cached_property
    def free(self) -> tuple[Dimension, ...]:
        return (self.index,)

    def __str__(self) -> str:
        return str(self.index)


@dataclass(frozen=True, eq=False)
class Extent(Expression):
    """How many values an index has."""

    index: Dimension

    def __str__(self) -> str:
        return f"|{self.index}|"


@dataclass(frozen=True, eq=False)
class Apply(Expression):
    """One of the kernel IR's operators, or `mask`.

    `mask(condition, value)` is present exactly where the condition is nonzero, and `value` there.
    Its first operand is a condition, as is that of `select`.
    """

    operator: str
    operands: tuple[Expression, ...]

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.operands

    def with_children(self, children: tuple[Expression, ...]) -> Expression:
        return Apply(self.operator, children)

    def __str__(self) -> str:
        if self.operator not in SYMBOLS:
            return f"{self.operator}({', '.join(map(str, self.operands))})"
        parts = (
            f"({each})" if _is_infix(each) and not _binds_tighter(each, self) else str(each)
            for each in self.operands
        )
        return f" {SYMBOLS[self.operator]} ".join(parts)


def _is_infix(expression: Expression) -> bool:
    return isinstance(expression, Apply) and expression.operator in SYMBOLS


def _binds_tighter(inner: Expression, outer: Apply) -> bool:
    is_product = isinstance(inner, Apply) and inner.operator == "mul"
    return is_product and outer.operator in ("add", "sub", "mul")


@dataclass(frozen=True, eq=False)
class _Wrapper(Expression):
    value: Expression

    @property
    def children(self) -> tuple[Expression, ...]:
        return (self.value,)

    def with_children(self, children: tuple[Expression, ...]) -> Expression:
        return replace(self, value=children[0])


@dataclass(frozen=True, eq=False)
class Typed(_Wrapper):
    """`value` as `dtype`. A half is computed in float32, and rounded once."""

    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype}({self.value})"


@dataclass(frozen=True, eq=False)
class Stored(_Wrapper):
    """Whether `value` is present. It is itself present only where it is true."""

    def __str__(self) -> str:
        return f"stored({self.value})"


LEFT, RIGHT = Access("left"), Access("right")


class Reducer(NamedTuple):
    """`combine`, of `LEFT` and `RIGHT`, is associative and commutative."""

    name: str
    combine: Expression
    identity: Literal


def _reducer(name: str, operator: str, identity: complex) -> Reducer:
    return Reducer(name, Apply(operator, (LEFT, RIGHT)), Literal(identity))


SUM, PRODUCT = _reducer("sum", "add", 0), _reducer("prod", "mul", 1)
MAX, MIN = _reducer("max", "max", -math.inf), _reducer("min", "min", math.inf)


@dataclass(frozen=True, eq=False)
class Reduce(_Wrapper):
    """The values that are present, over `indices`, combined. With none, the reducer's identity."""

    indices: tuple[Dimension, ...]
    reducer: Reducer = SUM

    @cached_property
    def free(self) -> tuple[Dimension, ...]:
        return tuple(index for index in self.value.free if index not in self.indices)

    def __str__(self) -> str:
        return f"{self.reducer.name}[{', '.join(map(str, self.indices))}]({self.value})"


@dataclass(frozen=True)
class Assignment:
    """`output = value`, computed in `dtype`, as one nest of loops.

    Its reductions lie side by side, over the indices that the output lacks.
    """

    output: Access
    value: Expression
    dtype: DType
    watch: bool = False  # whether to raise an alarm on storing a value that is not finite
    pattern: Access | None = None  # the sparse operand whose slots the output has; else it is dense

    def __str__(self) -> str:
        return f"{self.output} = {self.value}"

    @cached_property
    def accesses(self) -> list[Access]:
        """The pattern first, and the output last unless it is read too."""
        leading = [self.pattern] if self.pattern else []
        return list(dict.fromkeys([*leading, *accesses(self.value), self.output]))

    @cached_property
    def reductions(self) -> dict[Reduce, DType]:
        return outer_reductions(self.value, self.dtype)


def typed_children(expression: Expression, dtype: DType) -> list[tuple[Expression, DType]]:
    """Each with the type that it is computed in."""
    match expression:
        case Typed(value, own):
            return [(value, accumulator_type(own))]
        case Apply("mask" | "select", (condition, *values)):
            return [(condition, BOOL), *((value, dtype) for value in values)]
    return [(child, dtype) for child in expression.children]


def outer_reductions(expression: Expression, dtype: DType) -> dict[Reduce, DType]:
    """Those inside no other, each with the type that its value is needed in."""
    found: dict[Reduce, DType] = {}
    seen, waiting = set(), [(expression, dtype)]
    while waiting:
        node, type = pair = waiting.pop()
        if isinstance(node, Reduce):
            found[node] = type if found.get(node, BOOL) == BOOL else found[node]
        elif pair not in seen:
            seen.add(pair)
            waiting += reversed(typed_children(node, type))
    return found


def nodes(expression: Expression) -> Iterator[Expression]:
    """Each distinct node once, parents first."""
    seen, waiting = set(), [expression]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += reversed(node.children)


def accesses(expression: Expression) -> list[Access]:
    return [node for node in nodes(expression) if isinstance(node, Access)]


def transform(expression: Expression, rule: Callable[[Expression], Expression]) -> Expression:
    """`rule` applied to every node, children first."""
    done: dict[Expression, Expression] = {}

    def visit(node: Expression) -> Expression:
        if node not in done:
            children = tuple(map(visit, node.children))
            done[node] = rule(node if children == node.children else node.with_children(children))
        return done[node]

    return visit(expression)


def substitute(expression: Expression, replacements: Mapping[Any, Expression]) -> Expression:
    """The outermost match wins, and a replacement is not searched."""
    done = dict(replacements)

    def visit(node: Expression) -> Expression:
        if node not in done:
            done[node] = node.with_children(tuple(map(visit, node.children)))
        return done[node]

    return visit(expression)


def rename(expression: Expression, names: Mapping[Dimension, Dimension]) -> Expression:
    """Every mention of these indices at once, those that a reduction binds included."""

    def renamed(node: Expression) -> Expression:
        match node:
            case Access(indices=indices) | Reduce(indices=indices):
                return replace(node, indices=tuple(names.get(index, index) for index in indices))
            case Coordinate(index) | Extent(index):
                return replace(node, index=names.get(index, index))
        return node

    return transform(expression, renamed)


def joined(operator: str, operands: list[Expression] | tuple[Expression, ...]) -> Expression:
    """A chain of one operator, from the left."""
    *rest, last = operands
    return Apply(operator, (joined(operator, rest), last)) if rest else last


def flattened(operator: str, expression: Expression) -> list[Expression]:
    """The operands of a chain of one operator, however it is bracketed."""
    if isinstance(expression, Apply) and expression.operator == operator:
        return [part for each in expression.operands for part in flattened(operator, each)]
    return [expression]


def masked(condition: Expression, value: Expression) -> Apply:
    return Apply("mask", (condition, value))
