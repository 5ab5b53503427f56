"""The tables of rules, and what all rules are written with."""

from collections.abc import Callable, Sequence
from typing import Any

from ust.codegen.expression import Typed
from ust.codegen.tracing import elementwise
from ust.codegen.tracing.symbols import Symbol, Trace
from ust.formats.dtypes import DType, is_half

from ... import tracing
from ...interop.torch_dense import library
from ..recorder import Recorder
from ..values import Value, Window

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}  # by name, with or without the overload's
VIEWS: dict[str, Rule] = {}
TRACE = Trace(library(None).promote, tracing.describe, tracing.Traced)


def rule(names: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


def mapped(
    record: Recorder,
    function: Callable[..., Any],
    operands: Sequence[Any],
    dtype: DType | None = None,
) -> Value:
    """A function of symbols, of values and numbers that are first cast to `dtype`, if given."""
    values = record.aligned([each for each in operands if isinstance(each, Value)])
    waiting = iter(values)

    def symbol(operand: Any) -> Symbol:
        if not isinstance(operand, Value):
            require(isinstance(operand, int | float))
            return TRACE.literal(operand)
        own = TRACE.kind(TRACE, next(waiting).expression, (), operand.dtype)
        return own if dtype is None else elementwise.astype(own, dtype)

    result = function(*map(symbol, operands))
    return Value(result.expression, values[0].axes if values else (), result.dtype)


def cast(x: Value, dtype: DType) -> Value:
    """A half is rounded after each operator, as torch rounds it."""
    is_settled = isinstance(x.expression, Window | Typed) and x.expression.dtype == x.dtype
    if x.dtype == dtype and (is_settled or not is_half(dtype)):
        return x
    own = x.expression if is_settled else Typed(x.expression, x.dtype)
    return Value(own if x.dtype == dtype else Typed(own, dtype), x.axes, dtype)
