"""The grammar of kernels.

A value is a scalar or a vector: a group of lanes, which is a SIMD register on a CPU and part of a
warp on a GPU. Control flow depends on scalars only; lanes are switched off by masks.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ust.formats.dtypes import BOOL, INT64, DType


class Type(NamedTuple):
    dtype: DType
    lanes: int = 1


INDEX = Type(INT64)


def _operator(name: str, reflected: bool = False) -> Any:
    def method(self: Expr, *others: Any) -> Expr:
        from .algebra import apply

        return apply(name, *others, self) if reflected else apply(name, self, *others)

    return method


@dataclass(frozen=True)
class Expr:
    """Operators build new expressions. `==` compares structure; `equals` builds a comparison."""

    type: Type = field(kw_only=True)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __neg__, __abs__ = _operator("neg"), _operator("abs")
    __floordiv__, __mod__ = _operator("div"), _operator("mod")
    __lshift__, __rlshift__, __rshift__ = _operator("shl"), _operator("shl", True), _operator("shr")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    equals, differs = _operator("eq"), _operator("ne")
    min, max = _operator("min"), _operator("max")


@dataclass(frozen=True)
class Buffer:
    """Memory that a kernel is given, addressed in elements."""

    name: str
    dtype: DType
    writable: bool = False
    immediate: bool = False  # one number from the host, which a GPU is passed by value


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: Any

    def __eq__(self, other: object) -> bool:
        """By spelling, which tells the zeros apart and makes NaN equal NaN."""
        return (
            isinstance(other, Const)
            and self.type == other.type
            and repr(self.value) == repr(other.value)
        )

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Var(Expr):
    name: str
    mutable: bool = False


@dataclass(frozen=True)
class Op(Expr):
    operator: str  # from the table in `operators.py`
    operands: tuple[Expr, ...]


@dataclass(frozen=True)
class Cast(Expr):
    value: Expr


@dataclass(frozen=True)
class Broadcast(Expr):
    value: Expr


@dataclass(frozen=True)
class Ramp(Expr):
    """`base + lane * stride`. As an index with stride 1, it makes a contiguous access."""

    base: Expr
    stride: Expr


@dataclass(frozen=True)
class Packed(Expr):
    """Consecutive numbers from `base`, in the lanes that are on. It expands or fills a run."""

    base: Expr
    mask: Expr


@dataclass(frozen=True)
class LaneScan(Expr):
    """In each lane, the sum of the lanes up to and including it."""

    value: Expr


@dataclass(frozen=True)
class Lane(Expr):
    value: Expr
    number: int


@dataclass(frozen=True)
class Shuffle(Expr):
    """Some lanes of two vectors, the second's numbered after the first's. Only a CPU has it."""

    first: Expr
    second: Expr
    picks: tuple[int, ...]


@dataclass(frozen=True)
class LaneSum(Expr):
    """The sum of a vector's lanes, in an order that depends only on the target."""

    value: Expr


@dataclass(frozen=True)
class LaneCount(Expr):
    """How many lanes of a mask are on."""

    mask: Expr


@dataclass(frozen=True)
class LaneBits(Expr):
    """A word whose bit n is lane n of a mask. Only a CPU has it."""

    mask: Expr


@dataclass(frozen=True)
class Load(Expr):
    """Where the mask is off, the result is zero and memory is not touched."""

    buffer: Buffer
    index: Expr
    mask: Expr


@dataclass(frozen=True)
class Tile:
    """A matrix in a buffer. Past `rows` and `columns` it is zero, and memory is not touched."""

    buffer: Buffer
    corner: Expr
    row_stride: Expr
    column_stride: Expr
    rows: Expr
    columns: Expr


@dataclass(frozen=True)
class TileProduct(Expr):
    """`addend + left @ right`, a matrix of `height` rows that follow each other in the lanes."""

    addend: Expr
    left: Tile
    right: Tile
    height: int
    depth: int


@dataclass(frozen=True)
class Call(Expr):
    function: str
    arguments: tuple[Expr, ...]


@dataclass(frozen=True)
class Define:
    variable: Var
    value: Expr


@dataclass(frozen=True)
class Assign:
    variable: Var
    value: Expr


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    index: Expr
    value: Expr
    mask: Expr
    atomic: bool = False  # adds to what is there, whatever other lanes and groups are doing


@dataclass(frozen=True)
class Prefetch:
    """A hint that an element will be read soon. It may lie outside the buffer."""

    buffer: Buffer
    index: Expr


@dataclass(frozen=True)
class For:
    """With `spread`, iterations are independent, and lie along axis 1, 2 or 3 of a grid."""

    variable: Var
    start: Expr
    stop: Expr
    step: int
    body: Block
    spread: int = 0


@dataclass(frozen=True)
class While:
    condition: Expr
    body: Block


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Block


Statement: TypeAlias = Define | Assign | Store | Prefetch | For | While | If
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    """Buffers come first, and none overlaps one that is written. Scalars are 64-bit integers."""

    name: str
    parameters: tuple[Buffer | Var, ...]
    body: Block
    group: int = 1  # on a GPU, how many threads share each vector and repeat each scalar


TRUE, FALSE = Const(True, type=Type(BOOL)), Const(False, type=Type(BOOL))
# A scalar that the launcher supplies: no two tasks that run at once have the same.
THREAD = Var("thread", type=INDEX)
ZERO, ONE = Const(0, type=INDEX), Const(1, type=INDEX)


_NODES = (Expr, Buffer, Tile, Define, Assign, Store, Prefetch, For, While, If)
_LEAVES = frozenset([Type, str, int, bool])  # most fields, which are quicker to rule out


def descendants(node: Any) -> Iterator[Expr | Buffer | Tile | Statement]:
    """A node, or a tuple of them, with everything inside."""
    waiting = [node]
    while waiting:
        if (kind := type(node := waiting.pop())) is tuple:
            waiting += reversed(node)
        elif kind not in _LEAVES and isinstance(node, _NODES):
            yield node
            waiting += reversed(vars(node).values())


def is_stable(expression: Expr) -> bool:
    """Whether an expression has the same value wherever it is in scope."""
    return not any(
        isinstance(node, Call)
        or (isinstance(node, Var) and node.mutable)
        or (isinstance(node, Buffer) and node.writable)
        for node in descendants(expression)
    )
