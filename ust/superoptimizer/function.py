"""The function that `superoptimize` returns: traced once for each kind of arguments."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import update_wrapper
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from ust.codegen.tracing.symbols import Symbol, as_number
from ust.superopt.search import Settings

from .. import gradients, tracing
from ..creation import asarray
from ..interop import is_sparse, is_spmatrix, view_of
from ..tensor import Tensor
from .optimized import Optimized, optimize
from .problems import kind_of
from .report import Report
from .surroundings import Surroundings, is_constant
from .symbols import Strict

_MOST_KEPT = 64
_MOST_RETRIES = 3  # of tuning, in the hope of operands without a NaN
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype)
_CONTAINERS = (tuple, list, dict)
_array_types: set[type] = set()  # those met so far, which saves asking each library


class _Traced(NamedTuple):
    optimized: Optimized
    places: dict[str, int]  # of the operands that are among the arguments' arrays
    others: dict[str, Any]  # the rest: numbers, and arrays that the function captured
    layout: Any  # what the function returns, with the number of each result in its place
    names: dict[str, str]
    surroundings: Surroundings


class Superoptimized:
    """`report` describes the plan of the latest call."""

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._settings = function, settings
        self._traced: dict[Hashable, _Traced] = {}
        self._optimized: dict[Hashable, Optimized] = {}
        self._views: dict[int, tuple[Any, Tensor]] = {}
        self._unsettled = 0
        self._latest: _Traced | None = None

    @property
    def report(self) -> Report:
        if self._latest is None:
            raise RuntimeError("there is no report yet; the first call makes one")
        return self._latest.optimized.report.with_names(self._latest.names)

    @property
    def _traced_function(self) -> Callable[..., Any]:
        """What runs when another traced function calls this one."""
        return self._function

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __reduce__(self) -> Any:
        """As a decorated function, by name; or else without what it has compiled."""
        module, name = inspect.getmodule(self._function), getattr(self, "__qualname__", "")
        is_named = getattr(module, name, None) is self
        return name if is_named else (Superoptimized, (self._function, self._settings))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        given = (arguments, keywords) if keywords else arguments
        arrays: list[Any] = []
        opaque: list[Any] = []
        key = _signature(given, arrays, opaque)
        if opaque and any(isinstance(each, Symbol) for each in opaque):
            return self._function(*arguments, **keywords)  # it becomes part of the caller's search
        operands = [
            x if type(x) is np.ndarray else self._viewed(n, x) for n, x in enumerate(arrays)
        ]
        key = key, *map(kind_of, operands)
        traced = self._traced.get(key)
        if traced is None or not traced.surroundings.unchanged():
            traced = self._trace(arguments, keywords, arrays, operands)
            # Only another trace can tell whether an object or a captured array has changed.
            captures = any(as_number(each) is None for each in traced.others.values())
            is_plain = traced.surroundings.are_watched and not (opaque or captures)
            if is_plain and self._is_final(traced.optimized):
                _keep(self._traced, key, traced)
        self._latest = traced
        optimized = traced.optimized
        if optimized.runs_unfused and not gradients.wanted(*operands, *traced.others.values()):
            return self._with(arguments, keywords, arrays, operands)
        results = optimized(traced.others | {k: operands[n] for k, n in traced.places.items()})
        layout, results = traced.layout, [x[()] if _is_scalar(x) else x for x in results]
        return results[layout] if type(layout) is int else _mapped(layout, results.__getitem__)

    def _is_final(self, optimized: Optimized) -> bool:
        return optimized.report.settled or self._unsettled >= _MOST_RETRIES

    def _viewed(self, n: int, array: Any) -> Any:
        """Another library's sparse array is validated, and a plan bound to it, only once."""
        if isinstance(array, Tensor) or not is_sparse(array):
            return array
        known = self._views.get(n)
        if known is None or known[0] is not array:
            if is_spmatrix(array):
                raise TypeError(
                    f"`*` is a matrix product for a {type(array).__name__}, but elementwise in a "
                    "superoptimized function; pass `ust.asarray(matrix)` or a SciPy sparse array"
                )
            if not (view := view_of(array)).shared:
                return asarray(array)  # a copy, which would not follow the array
            known = self._views[n] = array, Tensor(view)
        return known[1]

    def _with(self, arguments: Any, keywords: Any, arrays: list[Any], new: Sequence[Any]) -> Any:
        """The function's results, with something else for each array."""
        substitutes = dict(zip(map(id, arrays), new))
        positional, named = _mapped((arguments, keywords), lambda x: substitutes.get(id(x), x))
        return self._function(*positional, **named)

    def _trace(
        self, arguments: Any, keywords: Any, arrays: list[Any], operands: list[Any]
    ) -> _Traced:
        trace, surroundings = tracing.start(operands), Surroundings(self._function)
        trace.kind = Strict
        symbols = [trace.operand(each) for each in operands]
        places = {name: n for n, name in enumerate(trace.operands)}
        results: list[Symbol] = []

        def noted(result: Any) -> int:
            if not tracing.is_operand(result):
                raise TypeError(f"a traced function returns arrays, not {type(result).__name__}")
            results.append(trace.lift(result))
            return len(results) - 1

        layout = _mapped(self._with(arguments, keywords, arrays, symbols), noted)
        formulas = tuple(map(tracing.formula_of, results))
        read = {k: v for result in results for k, v in tracing.operands_of(result).items()}
        key = formulas, *((k, kind_of(asarray(v) if is_sparse(v) else v)) for k, v in read.items())
        if key not in self._optimized or not self._is_final(self._optimized[key]):

            def unfused() -> list[Any]:
                found = _leaves(self._with(arguments, keywords, arrays, operands))
                return [np.asarray(x) if isinstance(x, np.generic) else x for _, x in found]

            _keep(self._optimized, key, optimize(formulas, read, self._settings, unfused))
            self._unsettled += not self._optimized[key].report.settled
        labels = {id(x): label for label, x in _labelled(self._function, arguments, keywords)}
        return _Traced(
            self._optimized[key],
            {name: n for name, n in places.items() if name in read},
            {name: each for name, each in read.items() if name not in places},
            layout,
            {name: labels.get(id(arrays[n]), name) for name, n in places.items()}
            | {name: str(each) for name, each in read.items() if as_number(each) is not None},
            surroundings,
        )


def _signature(value: Any, arrays: list[Any], opaque: list[Any]) -> Any:
    """All of some arguments but their arrays, which are numbered and added to `arrays`."""
    if type(value) not in _array_types or _is_scalar(value):
        if _is_container(value):
            parts = value.values() if (is_named := isinstance(value, dict)) else value
            inner = [_signature(each, arrays, opaque) for each in parts]
            return type(value), is_named and tuple(value), *inner
        if isinstance(value, _CONSTANTS) or (isinstance(value, type) and is_constant(value)):
            return type(value), repr(value)
        if isinstance(value, Symbol) or not tracing.is_array(value):
            opaque.append(value)
            return None
        _array_types.add(type(value))
    for n, each in enumerate(arrays):
        if each is value:
            return n
    arrays.append(value)
    return len(arrays) - 1


def _is_scalar(result: Any) -> bool:
    return type(result) is np.ndarray and not result.ndim


def _is_container(value: Any) -> bool:
    return type(value) in _CONTAINERS or (isinstance(value, tuple) and hasattr(value, "_make"))


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if not _is_container(value):
        return function(value)
    if isinstance(value, dict):
        return {key: _mapped(each, function) for key, each in value.items()}
    return getattr(value, "_make", type(value))(_mapped(each, function) for each in value)


def _leaves(value: Any, label: str = "") -> Iterator[tuple[str, Any]]:
    if not _is_container(value):
        yield label, value
        return
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(each, f"{label}.{key}" if label else str(key))


def _labelled(function: Any, arguments: Any, keywords: Any) -> Iterator[tuple[str, Any]]:
    """The arguments by the names that the function gives them, for the report."""
    function = getattr(function, "forward", function)
    is_python = isinstance(function, FunctionType | MethodType)
    named = inspect.signature(function).bind_partial(*arguments, **keywords) if is_python else None
    return _leaves(dict(named.arguments) if named else {})


def _keep(kept: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(kept) >= _MOST_KEPT:
        kept.clear()
    kept[key] = value
