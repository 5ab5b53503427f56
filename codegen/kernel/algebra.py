"""Constructors that simplify as they build.

Only integers and masks are simplified, so a kernel rounds exactly as its schedule says. Affine
arithmetic keeps a `Ramp` a ramp, which is how a vector access is known to be contiguous.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ust.formats.dtypes import BOOL, INT64, DType

from .nodes import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Broadcast,
    Buffer,
    Cast,
    Const,
    Expr,
    Lane,
    LaneBits,
    LaneCount,
    LaneSum,
    Load,
    Op,
    Ramp,
    Shuffle,
    Type,
)
from .operators import CHOICES, COMPARISONS, OPERATORS, converted

_ON_BOOLEANS = {"add": "or", "mul": "and", "max": "or", "min": "and"}
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "xor", *COMPARISONS)},
    "div": operator.floordiv,
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
}
_NEUTRAL = {"add": ZERO, "sub": ZERO, "shr": ZERO, "mul": ONE, "div": ONE, "and": TRUE, "or": FALSE}
_ABSORBING = {"mul": ZERO, "and": FALSE, "or": TRUE}
_COMMUTING = frozenset(["add", "mul", "and", "or"])


def constant(value: Any, dtype: DType = INT64) -> Expr:
    """`value` as an expression, if it is not one already.

    An infinity stands for the largest or the smallest value of an integer type or of bool.
    """
    if isinstance(value, Expr):
        return value
    if isinstance(value, int) and dtype == INT64:  # an index must not wrap unseen
        return Const(int(np.int64(value)), type=Type(dtype))
    if dtype == BOOL and value == -math.inf:
        return FALSE
    return _converted(value, dtype)


def _converted(value: Any, dtype: DType) -> Const:
    return Const(converted(np.asarray(value), dtype).item(), type=Type(dtype))


def zero(type: Type) -> Expr:
    return broadcast(constant(0, type.dtype), type.lanes)


def broadcast(value: Expr, lanes: int) -> Expr:
    if value.type.lanes == lanes:
        return value
    return Broadcast(value, type=Type(value.type.dtype, lanes))


def ramp(base: Expr, lanes: int, stride: Expr = ONE) -> Expr:
    return Ramp(base, stride, type=Type(INT64, lanes)) if lanes > 1 else base


def cast(value: Expr, dtype: DType) -> Expr:
    if value.type.dtype == dtype:
        return value
    if isinstance(value, Const):
        return _converted(value.value, dtype)
    return Cast(value, type=Type(dtype, value.type.lanes))


def select(condition: Expr, chosen: Any, otherwise: Any) -> Expr:
    return _choice("select", condition, chosen, otherwise)


def _choice(name: str, condition: Expr, chosen: Any, otherwise: Any) -> Expr:
    chosen, otherwise = _expressions(chosen, otherwise)
    if isinstance(condition, Const):
        return chosen if condition.value else otherwise
    operands = _widened(condition, chosen, otherwise)
    return Op(name, operands, type=operands[1].type)


def lane(value: Expr, number: int) -> Expr:
    return Lane(value, number, type=Type(value.type.dtype))


def shuffle(first: Expr, second: Expr, picks: Iterable[int]) -> Expr:
    chosen = tuple(picks)
    return Shuffle(first, second, chosen, type=Type(first.type.dtype, len(chosen)))


def lane_sum(value: Expr) -> Expr:
    return LaneSum(value, type=Type(value.type.dtype)) if value.type.lanes > 1 else value


def lane_count(mask: Expr) -> Expr:
    return LaneCount(mask, type=Type(INT64)) if mask.type.lanes > 1 else cast(mask, INT64)


def lane_bits(mask: Expr) -> Expr:
    return LaneBits(mask, type=Type(INT64)) if mask.type.lanes > 1 else cast(mask, INT64)


def bit(word: Expr, number: Expr) -> Expr:
    return (word >> number & 1).differs(0)


def first_lanes(count: Expr, lanes: int) -> Expr:
    """A mask made from bits, which suits mask registers. `count` is from 0 to `lanes`."""
    return bit((1 << count) - 1, ramp(ZERO, lanes))


def load(buffer: Buffer, index: Expr, mask: Expr = TRUE) -> Expr:
    return Load(buffer, index, access_mask(index, mask), type=Type(buffer.dtype, index.type.lanes))


def access_mask(index: Expr, mask: Expr) -> Expr:
    """A scalar index does not depend on the lanes, so their mask says nothing about it."""
    if mask == TRUE or mask.type.lanes > index.type.lanes:
        return TRUE
    return broadcast(mask, index.type.lanes)


def apply(name: str, *arguments: Any) -> Expr:
    if name in CHOICES:
        return _choice(name, *arguments)
    operands = _expressions(*arguments)
    dtype = operands[0].type.dtype
    if dtype == BOOL:
        name = _ON_BOOLEANS.get(name, name)
    if dtype in (BOOL, INT64) and len(operands) == 2:
        simpler = _simplified(name, *operands)
        if simpler is not None:
            return simpler
    operands = _widened(*operands)
    return Op(name, operands, type=Type(OPERATORS[name].result(dtype), operands[0].type.lanes))


def _simplified(name: str, left: Expr, right: Expr) -> Expr | None:
    if isinstance(left, Const) and isinstance(right, Const) and name in _FOLDS:
        dtype = BOOL if name in COMPARISONS else left.type.dtype
        return constant(_FOLDS[name](left.value, right.value), dtype)
    if name in _COMMUTING and (isinstance(left, Const) or isinstance(right, Ramp)):
        left, right = right, left
    if right == _NEUTRAL.get(name):
        return left
    if right == _ABSORBING.get(name):
        return right
    if name == "sub" and left == right:
        return ZERO
    if isinstance(left, Ramp) and name in ("add", "sub", "mul"):
        lanes = left.type.lanes
        if right.type.lanes == 1:
            stride = left.stride * right if name == "mul" else left.stride
            return ramp(apply(name, left.base, right), lanes, stride)
        if isinstance(right, Ramp) and name != "mul":
            parts = apply(name, left.base, right.base), apply(name, left.stride, right.stride)
            return ramp(parts[0], lanes, parts[1])
    return None


def _expressions(*arguments: Any) -> tuple[Expr, ...]:
    """Numbers take the type of the expression beside them."""
    dtype = next((each.type.dtype for each in arguments if isinstance(each, Expr)), INT64)
    return tuple(constant(each, dtype) for each in arguments)


def _widened(*operands: Expr) -> tuple[Expr, ...]:
    lanes = max(operand.type.lanes for operand in operands)
    return tuple(broadcast(operand, lanes) for operand in operands)
