"""Symbols, and the trace that knows the arrays and numbers behind them.

An axis is named by its place from the right, so broadcasting renames nothing. A reduction names
the indices that it binds after what it holds, so equal programs give equal expressions.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from string import ascii_uppercase
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ust.formats.axes import Dimension
from ust.formats.dtypes import INT64, DType, value_type
from ust.formats.format import TensorFormat

from ..expression import (
    ORIGIN,
    Access,
    Apply,
    Coordinate,
    Expression,
    Literal,
    Reduce,
    Reducer,
    Stored,
    Typed,
    accesses,
    masked,
    nodes,
    rename,
    substitute,
)
from ..support import EVERYWHERE, support
from .promotion import types_of
from .steps import remembered

Shape: TypeAlias = tuple[int, ...]
S = TypeVar("S", bound="Symbol")

_STRUCTURAL = range(-2, 3)  # integers that are part of a formula. Other numbers are arguments.
_NUMBERS = (int, float, complex, np.generic)
_ZERO = Literal(0)


class Description(NamedTuple):
    shape: Shape
    dtype: DType
    sparse: bool


@cache
def axis_indices(ndim: int) -> tuple[Dimension, ...]:
    return tuple(Dimension(f"a{ndim - axis}") for axis in range(ndim))


@dataclass(eq=False, repr=False)  # never changed, but a frozen one takes thrice as long to make
class Symbol:
    """An array that has not been computed: `expression`, evaluated in `dtype`."""

    trace: Trace
    expression: Expression
    shape: Shape
    dtype: DType
    sparse: bool = False
    number: Any = None  # the value, if the caller gave a number
    format: TensorFormat | None = None  # what was asked for, should this be a result

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def signature(self) -> Hashable:
        """All that an operation can depend on, short of reading a number."""
        return self.expression, self.shape, self.dtype, self.sparse, type(self.number)  # type: ignore[return-value]

    @property
    def indices(self) -> tuple[Dimension, ...]:
        """An index for each axis, or `ORIGIN` for one of extent 1 that no operand has."""
        free = self.expression.free
        return tuple(index if index in free else ORIGIN for index in axis_indices(self.ndim))

    @property
    def stored(self) -> Expression:
        """The condition that it is present, with whatever leaves that unchanged peeled off."""
        value = self.expression
        while isinstance(value, Typed):
            value = value.value
        match value:
            case Apply("mask", (Stored() as condition, _)):
                return condition
        return Stored(value)

    @property
    def has_gaps(self) -> bool:
        """Whether some points may be absent, as they can be in a dense result too."""
        return not self.trace.is_everywhere(self.expression) or any(
            isinstance(node, Apply) and node.operator == "mask" for node in nodes(self.expression)
        )

    def within(self, dtype: DType) -> Expression:
        """The expression, as a part of one that is computed in `dtype`."""
        value = self.expression
        is_settled = isinstance(value, Typed) and value.dtype == self.dtype
        if dtype == self.dtype or is_settled or isinstance(value, Access | Literal):
            return value
        return Typed(value, self.dtype)

    def holding(
        self: S, expression: Expression, dtype: DType | None = None, shape: Shape | None = None
    ) -> S:
        """What was computed from this symbol alone. It stays sparse if its support allows."""
        return type(self)(
            self.trace,
            expression,
            self.shape if shape is None else shape,
            self.dtype if dtype is None else dtype,
            self.sparse and not self.trace.is_everywhere(expression),
        )

    def as_dense(self: S, shape: Shape | None = None) -> S:
        """The same expression, for a function that is to take it as present everywhere."""
        return type(self)(self.trace, self.expression, shape or self.shape, self.dtype)

    @remembered
    def placed(self: S, places: tuple[int | None, ...], shape: Shape) -> S:
        """With each axis moved to its place in `shape`. One with no place has extent 1."""
        new = axis_indices(len(shape))
        names = {
            index: ORIGIN if place is None else new[place]
            for index, place in zip(axis_indices(self.ndim), places, strict=True)
        }
        if all(old == name for old, name in names.items()):
            return replace(self, shape=shape, format=None)
        value = substitute(rename(self.expression, names), {Coordinate(ORIGIN): Literal(0)})
        return replace(self, expression=value, shape=shape, format=None)

    @remembered
    def coordinate(self: S, axis: int) -> S:
        """The position along an axis, as in `numpy.ogrid`."""
        index, axis = self.indices[axis], axis % self.ndim
        shape = (self.shape[axis], *[1] * (self.ndim - axis - 1))
        value = Literal(0) if index == ORIGIN else Coordinate(index)
        return type(self)(self.trace, value, shape, INT64)

    @remembered
    def restricted(self: S, condition: Expression) -> S:
        """Present only where a condition on sparse operands holds."""
        if condition == self.stored:
            return replace(self, sparse=True)
        return replace(self, sparse=True).holding(masked(condition, self.expression))

    @remembered
    def filled(self: S, fill: Literal = _ZERO) -> S:
        """Dense, with `fill` at the absent points."""
        if not self.has_gaps:
            return self
        value = Apply("select", (self.stored, self.expression, fill))
        return type(self)(self.trace, value, self.shape, self.dtype)


class Trace:
    """The operands of one computation, by the names that its expressions give them."""

    def __init__(
        self,
        promote: Callable[[DType, Any], DType],
        describe: Callable[[Any], Description],
        kind: type[Symbol] = Symbol,
    ) -> None:
        self.types, self._describe, self.kind = types_of(promote), describe, kind
        self._lifted: dict[Hashable, Symbol] = {}
        self.operands: dict[str, Any] = {}  # arrays, and the numbers of immediate accesses
        self.sparse: frozenset[str] = frozenset()
        self.prunes = False  # whether a mask was meant to drop entries
        self.reads = 0  # how often the expression has depended on the value of an immediate
        self.within_entries = False  # whether symbols now stand for entries, and not for arrays

    @property
    def context(self) -> Hashable:
        return self.types, self.sparse

    def lift(self, value: Any) -> Symbol:
        """The symbol for an array or a number: the same one each time."""
        if isinstance(value, Symbol):
            if value.trace is not self:
                raise ValueError("a traced value outlived its function; keep only real results")
            return value
        number = as_number(value)
        key: Any = id(value) if number is None else (type(number), repr(number))
        if key not in self._lifted:
            self._lifted[key] = self.operand(value)
        return self._lifted[key]

    def operand(self, value: Any) -> Symbol:
        """A symbol with a name of its own."""
        count = len(self.operands)
        if (number := as_number(value)) is None:
            name = ascii_uppercase[count % 26] + str(count // 26 or "")
            shape, dtype, sparse = self._describe(value)
            self.operands[name] = value
            if sparse:
                self.sparse |= {name}
            return self.kind(self, _access(name, len(shape), False), shape, dtype, sparse)
        if is_structural(number):
            return self.literal(number)
        self.operands[name := f"c{count}"] = number
        return self.kind(self, _access(name, 0, True), (), _type_of(type(number)), number=number)

    def literal(self, number: complex) -> Symbol:
        return self.kind(self, _literal(number), (), _type_of(type(number)), number=number)

    def read(self, symbol: Symbol) -> Any:
        """A symbol's number, for a decision that depends on it."""
        self.reads += symbol.number is not None and not isinstance(symbol.expression, Literal)
        return symbol.number

    def is_everywhere(self, expression: Expression) -> bool:
        return is_everywhere(expression, self.sparse)


# Equal nodes that are one object compare at once.


@lru_cache(maxsize=1024)
def _access(name: str, ndim: int, immediate: bool) -> Access:
    return Access(name, axis_indices(ndim), immediate)


_literal = lru_cache(maxsize=64, typed=True)(Literal)
_type_of: Callable[[type], DType] = cache(value_type)


@lru_cache(maxsize=4096)
def is_everywhere(expression: Expression, sparse: frozenset[str]) -> bool:
    return support(expression, sparse) == EVERYWHERE


def as_number(value: Any) -> Any:
    """The Python or NumPy number that `value` is, or else None."""
    if type(value) is np.ndarray and not value.ndim:
        value = value[()]
    elif type(value) is int and not -(2**63) <= value < 2**64:  # no kernel could take it
        value = float(value)
    return value if isinstance(value, _NUMBERS) else None


def is_structural(number: Any) -> bool:
    return type(number) in (bool, int) and number in _STRUCTURAL


def broadcast(*symbols: Symbol) -> list[Symbol]:
    """The symbols with one shape, by NumPy's rules. Those without axes stay as they are."""
    if len({each.shape for each in symbols} - {()}) < 2:
        return list(symbols)
    ndim = max(each.ndim for each in symbols)
    padded = [(1,) * (ndim - each.ndim) + each.shape for each in symbols]
    extents = [set(sizes) - {1} or {1} for sizes in zip(*padded)]
    if any(len(each) > 1 for each in extents):
        shapes = " and ".join(str(each.shape) for each in symbols)
        raise ValueError(f"operands of shapes {shapes} do not broadcast together")
    shape = tuple(each.pop() for each in extents)

    def stretched(symbol: Symbol) -> Symbol:
        sizes = enumerate(symbol.shape, ndim - symbol.ndim)
        return symbol.placed(tuple(at if size == shape[at] else None for at, size in sizes), shape)

    return [stretched(each) if each.shape else each for each in symbols]


def bound(term: Expression, indices: Sequence[Dimension], reducer: Reducer) -> Reduce:
    """A reduction, whose indices are named after an axis that they subscript and after its depth.

    So a name has one extent wherever it occurs, and differs from all those inside.
    """
    depth, names = _depth(term), dict[Dimension, Dimension]()
    for access in accesses(term):
        for axis, index in enumerate(access.indices):
            if index in indices and index not in names:
                names[index] = Dimension(f"r{depth}_{len(names)}_{access.operand}_{axis}")
    return Reduce(rename(term, names), tuple(names.values()), reducer)


def _depth(expression: Expression) -> int:
    inner = (node.indices[0].name for node in nodes(expression) if isinstance(node, Reduce))
    return 1 + max((int(name[1:].partition("_")[0]) for name in inner), default=0)
