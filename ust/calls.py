"""A call of an operation: traced once for each kind of operands, and then only looked up."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ust.codegen.tracing import elementwise
from ust.codegen.tracing.steps import recalled
from ust.codegen.tracing.symbols import Symbol, as_number, is_structural
from ust.formats.dtypes import FLOAT16, DType, is_bfloat16
from ust.formats.format import as_format
from ust.planner.formulas.formula import Formula
from ust.planner.kept import Kept

from . import evaluation, tracing
from .interop import library_of
from .methods import Algebra
from .products import check_shape


class Call(NamedTuple):
    """`function(*operands, *options)`, once the operands are symbols."""

    function: Callable[..., Symbol]
    operands: Sequence[Any]
    options: tuple[Any, ...] = ()
    out: Any = None
    format: Any = None
    # A user's function takes part, and what it captured may have changed since the last call.
    retraces: bool = False
    optional: int = 0  # how many of the last operands may be None


class _Prepared(NamedTuple):
    formula: Formula
    places: tuple[tuple[str, int], ...]  # each operand's name, and its place in the call
    shortcut: evaluation.Routine | None  # if it was found by a glance at the operands


_prepared: Kept[_Prepared] = Kept()
# Where `ust.plan` collects the formulas that an operation evaluates.
recording: ContextVar[list[tuple[Formula, dict[str, Any]]] | None] = ContextVar("log", default=None)


def run(call: Call) -> Any:
    function, operands, options, out, format, retraces, _ = call
    is_plain = out is None and not retraces and recording.get() is None
    shortcut = None
    if is_plain and (seen := evaluation.glance(operands)):
        kinds, held = seen
        key = None, function, options, format, *kinds
        _, places, shortcut = _prepared.get(key) or _prepare(key, call, operands, glanced=True)
    if shortcut:
        result = shortcut({name: held[place] for name, place in places})
    elif traced := [each for each in operands if isinstance(each, Symbol)]:
        if out is not None:
            raise TypeError("a traced function cannot write to out=; return the result instead")
        return _applied(call, [x if x is None else traced[0].trace.lift(x) for x in operands])
    else:
        result = evaluate(*prepare(call), out)
    return result[()] if type(result) is np.ndarray and not result.ndim and out is None else result


def evaluate(formula: Formula, operands: dict[str, Any], out: Any = None) -> Any:
    if (log := recording.get()) is not None:
        log.append((formula, operands))
    return evaluation.evaluate(formula, operands, out)


def prepare(call: Call) -> tuple[Formula, dict[str, Any]]:
    """The formula of a call on real operands, and those by name."""
    operands = list(map(_as_operand, call.operands))
    if call.retraces:
        result, _ = _traced(call, operands)
        return tracing.formula_of(result), tracing.operands_of(result)
    kinds = [*map(_kind, operands), call.out is None or _kind(call.out)]
    key = call.function, call.options, call.format, *kinds
    found = _prepared.get(key) or _prepare(key, call, operands, glanced=False)
    return found.formula, {name: operands[place] for name, place in found.places}


def _prepare(key: Hashable, call: Call, operands: Sequence[Any], glanced: bool) -> _Prepared:
    """A trace that has read a number is kept for that number alone."""
    exact = key, *[repr(each) for each in operands if as_number(each) is not None]
    if found := _prepared.get(exact):
        return found
    result, names = _traced(call, operands)
    formula, named = tracing.formula_of(result), tracing.operands_of(result)
    places = tuple((name, names.index(name)) for name in named)
    shortcut = evaluation.shortcut_for(formula, named) if glanced else None
    return _prepared.add(exact if result.trace.reads else key, _Prepared(formula, places, shortcut))


def _as_operand(value: Any) -> Any:
    if isinstance(value, Algebra):
        return value
    if isinstance(value, (list, tuple)):
        return np.asarray(value)
    return value if (number := as_number(value)) is None else number


def _kind(value: Any) -> tuple[Any, ...]:
    """What a formula depends on, unless it has read a number."""
    if type(value) is np.ndarray:
        return value.shape, value.dtype
    if isinstance(value, Algebra):
        return tracing.describe(value), value._view.library  # type: ignore[attr-defined]
    if value is None or as_number(value) is not None:
        return type(value), value if is_structural(value) else None
    return tracing.describe(value), type(value)


def _traced(call: Call, operands: Sequence[Any]) -> tuple[Symbol, list[str | None]]:
    """The result, and the name that each operand got."""
    trace = tracing.start(each for each in operands if each is not None)
    symbols = [each if each is None else trace.operand(each) for each in operands]
    result = _applied(call, symbols)
    if call.out is not None:
        result = _fitted(result, call.out)
    return result, [None if x is None else getattr(x.expression, "operand", None) for x in symbols]


def _applied(call: Call, symbols: Sequence[Symbol | None]) -> Symbol:
    if any(each is None for each in symbols[: len(symbols) - call.optional]):
        raise TypeError("expected an array or a number, not None")
    function = call.function if call.retraces else partial(recalled, call.function)
    result = function(*symbols, *call.options)
    if call.format is None:
        return result
    format = as_format(call.format, result.ndim)
    return replace(result, format=format, sparse=result.sparse and not format.is_strided)


def _fitted(result: Symbol, out: Any) -> Symbol:
    """The result as `out` will hold it."""
    library_of(out).writable(out)
    shape, dtype, _ = tracing.describe(out)
    check_shape(shape, result.shape)
    if result.format is not None and not result.format.is_strided:
        raise ValueError("out is dense, so it cannot go with a sparse format=")
    check_cast(result.dtype, dtype, "out")
    return replace(elementwise.astype(result, dtype), sparse=False)


def check_cast(result: DType, place: DType, name: str) -> None:
    source, target = (FLOAT16 if is_bfloat16(each) else each for each in (result, place))
    if not np.can_cast(source, target, "same_kind"):
        raise TypeError(f"{name} has type {place}, which cannot hold a result of type {result}")
