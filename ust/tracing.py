"""Running a function on symbols, to get the formulas of its results."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

import ust
from ust.codegen.expression import ORIGIN, Expression, Reduce, accesses, nodes, rename
from ust.codegen.tracing import structure
from ust.codegen.tracing.reductions import Axes
from ust.codegen.tracing.symbols import Description, Symbol, Trace, as_number, axis_indices
from ust.formats.axes import standard_dimensions
from ust.formats.dtypes import DType, value_type
from ust.formats.format import TensorFormat, as_format
from ust.formats.storage import Storage
from ust.planner.formulas.formula import Formula

from .interop import Library, is_sparse, leading, library_of, view_of
from .interop.numpy_arrays import NUMPY
from .methods import Algebra, Operators
from .products import as_dtype

_OPERANDS = (Operators, np.ndarray, int, float, complex, np.generic, list, tuple)


class Traced(Symbol, Operators):
    """A symbol with the operators and methods of a tensor."""

    def transpose(self, *axes: Any) -> Symbol:
        return structure.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Symbol:
        return self.transpose()

    @property
    def mT(self) -> Symbol:
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def __getitem__(self, key: Any) -> Symbol:
        return structure.with_new_axes(self, key)

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {self.shape}>"

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced function cannot branch on its values; write ust.where(condition, x, y) for "
            "`if`, & and | for `and` and `or`, and ust.maximum and ust.minimum for max and min"
        )

    def __float__(self) -> NoReturn:
        named = [name for name in sys._getframe(1).f_code.co_names if name in vars(math)]
        name = next((name for name in named if name in ust.__all__), "sin")
        raise TypeError(
            f"a traced value is not a Python number; write ust.{name} for math.{name} and its "
            "like, and x.astype(...) for float(x) and int(x)"
        )

    __int__ = __index__ = __complex__ = __floor__ = __ceil__ = __trunc__ = __float__

    def __array__(self, *options: Any, **named: Any) -> NoReturn:
        raise TypeError("a traced value is not an array yet; use operators and ust's functions")


def describe(array: Any) -> Description:
    """It reads no values, so it also takes a tensor that requires a gradient."""
    if isinstance(array, Algebra):
        tensor: Any = array
        return _description(tensor.parts[0]._current().storage)
    if type(array) is np.ndarray:
        return Description(array.shape, value_type(array.dtype), False)
    if is_sparse(array) and hasattr(array, "tensor_format"):  # nvmath's, which may be dense
        return _description(view_of(array).storage)
    if not hasattr(array, "dtype"):
        array = NUMPY.native(array)
    return Description(tuple(array.shape), as_dtype(array.dtype), is_sparse(array))


def _description(storage: Storage) -> Description:
    return Description(storage.shape, storage.val.dtype, not storage.format.is_strided)


def as_axes(axis: Any) -> Axes:
    """One axis or several, in a form that can be part of a key."""
    axis = axis.tolist() if hasattr(axis, "tolist") else axis
    return tuple(axis) if isinstance(axis, list) else axis


def library_for(values: Iterable[Any]) -> Library:
    return leading(
        (each._view.library, False)  # type: ignore[attr-defined]
        if isinstance(each, Algebra)
        else (library_of(each), not is_sparse(each))
        for each in values
        if as_number(each) is None
    )


def start(values: Iterable[Any]) -> Trace:
    """A trace for a computation on these arrays and numbers."""
    return Trace(library_for(values).promote, describe, Traced)


def formula_of(symbol: Symbol) -> Formula:
    """With its indices named i, j, k... in order of appearance."""
    value, trace, format = symbol.expression, symbol.trace, symbol.format
    if format is None and not symbol.sparse and not trace.is_everywhere(value):
        format = as_format("dense", symbol.ndim)
    return _formula(value, symbol.ndim, symbol.dtype, format, trace.prunes and symbol.sparse)


@lru_cache(maxsize=4096)
def _formula(
    value: Expression, ndim: int, dtype: DType, format: TensorFormat | None, prunes: bool
) -> Formula:
    inner = (index for node in nodes(value) if isinstance(node, Reduce) for index in node.indices)
    outer = axis_indices(ndim)
    used = list(dict.fromkeys([*(index for index in outer if index in value.free), *inner]))
    names = dict(zip(used, standard_dimensions(len(used))))
    indices = tuple(names.get(index, ORIGIN) for index in outer)
    return Formula(rename(value, names), indices, dtype, format, prunes=prunes)


def operands_of(symbol: Symbol) -> dict[str, Any]:
    return {name: symbol.trace.operands[name] for name in _names(symbol.expression)}


@lru_cache(maxsize=4096)
def _names(value: Expression) -> list[str]:
    return [each.operand for each in accesses(value)]


class Program(NamedTuple):
    """What a function computes."""

    formulas: tuple[Formula, ...]
    shapes: tuple[tuple[int, ...], ...]
    operands: dict[str, Any]  # its arguments, what it captured, and its numbers
    is_tuple: bool  # whether it returns its results as one


def trace(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Program:
    """Arrays among the arguments become symbols. Numbers and all else are passed as they are."""
    arrays = [each for each in (*arguments, *keywords.values()) if is_array(each)]
    record = start(arrays)

    def lifted(value: Any) -> Any:
        return record.lift(value) if is_array(value) else value

    returned = function(*map(lifted, arguments), **{k: lifted(v) for k, v in keywords.items()})
    is_tuple = isinstance(returned, tuple | list)
    results = [record.lift(each) for each in (returned if is_tuple else [returned])]
    operands = {name: value for each in results for name, value in operands_of(each).items()}
    shapes = tuple(each.shape for each in results)
    return Program(tuple(map(formula_of, results)), shapes, operands, is_tuple)


def is_array(value: Any) -> bool:
    is_dense = hasattr(value, "__dlpack_device__") and as_number(value) is None
    return isinstance(value, Algebra) or is_dense or is_sparse(value)


def is_operand(value: Any) -> bool:
    return isinstance(value, _OPERANDS) or is_array(value)
