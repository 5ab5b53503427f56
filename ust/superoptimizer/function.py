"""The function that `superoptimize` returns: traced once for each kind of arguments."""

import inspect
from collections.abc import Callable, Hashable
from functools import update_wrapper
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from ust.codegen.tracing.symbols import Symbol, as_number
from ust.superopt.search import Settings

from .. import gradients, tracing
from ..creation import asarray
from ..interop import is_sparse
from .arguments import Arguments, Views, is_scalar, leaves, mapped
from .chains import Chain
from .optimized import Optimized, optimize
from .problems import kind_of
from .race import Results
from .report import Report
from .stages import Stage, StagedTrace
from .surroundings import Surroundings

_MOST_KEPT = 64
_MOST_RETRIES = 3  # of tuning, in the hope of operands without a NaN


class _Traced(NamedTuple):
    optimized: Optimized | Chain
    places: dict[str, int]  # of the operands that are among the arguments' arrays
    others: dict[str, Any]  # the rest: numbers, and arrays that the function captured
    layout: Any  # what the function returns, with the number of each result in its place
    names: dict[str, str]  # the user's own, for the report
    surroundings: Surroundings


class Superoptimized:
    """`report` describes the plan of the latest call."""

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._settings = function, settings
        self._traced: dict[Hashable, _Traced] = {}
        self._optimized: dict[Hashable, Optimized | Chain] = {}
        self._views, self._retries = Views(), 0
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

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        arguments = Arguments(positional, keywords)
        if arguments.opaque and any(isinstance(each, Symbol) for each in arguments.opaque):
            return self._function(*positional, **keywords)  # it becomes part of the caller's search
        operands = self._views.operands(arguments.arrays)
        key = arguments.signature, *map(kind_of, operands)
        traced = self._traced.get(key)
        if traced is None or not traced.surroundings.unchanged():
            traced = self._trace(arguments, operands)
            # Only another trace can tell whether an object or a captured array has changed.
            captures = any(as_number(each) is None for each in traced.others.values())
            is_plain = traced.surroundings.are_watched and not (arguments.opaque or captures)
            if is_plain and self._is_final(traced.optimized):
                _keep(self._traced, key, traced)
        self._latest = traced
        optimized = traced.optimized
        if optimized.runs_unfused and not gradients.wanted(*operands, *traced.others.values()):
            return arguments.passed_to(self._function, operands)
        results = optimized(traced.others | {k: operands[n] for k, n in traced.places.items()})
        layout, results = traced.layout, [x[()] if is_scalar(x) else x for x in results]
        return results[layout] if type(layout) is int else mapped(layout, results.__getitem__)

    def _is_final(self, optimized: Optimized | Chain) -> bool:
        return optimized.is_settled or self._retries >= _MOST_RETRIES

    def _trace(self, arguments: Arguments, operands: list[Any]) -> _Traced:
        trace, surroundings = StagedTrace(operands), Surroundings(self._function)
        places = {name: n for n, name in enumerate(trace.operands)}
        results: list[Any] = []

        def numbered(result: Any) -> int:
            if not tracing.is_operand(result):
                raise TypeError(f"a traced function returns arrays, not {type(result).__name__}")
            results.append(result)
            return len(results) - 1

        def unfused() -> list[Any]:
            found = leaves(arguments.passed_to(self._function, operands))
            return [np.asarray(x) if isinstance(x, np.generic) else x for _, x in found]

        layout = mapped(arguments.passed_to(self._function, trace.arguments), numbered)
        inputs = trace.inputs(stages := trace.stages(results))
        names = {
            name: label for name, label in zip(places, arguments.labels(self._function)) if label
        }
        names |= {name: str(each) for name, each in inputs.items() if as_number(each) is not None}
        return _Traced(
            self._optimize(stages, inputs, unfused),
            {name: n for name, n in places.items() if name in inputs},
            {name: each for name, each in inputs.items() if name not in places},
            layout,
            names,
            surroundings,
        )

    def _optimize(
        self, stages: tuple[Stage, ...], inputs: dict[str, Any], unfused: Results
    ) -> Optimized | Chain:
        key = stages, *(kind_of(asarray(x) if is_sparse(x) else x) for x in inputs.values())
        found = self._optimized.get(key)
        if found is None or not self._is_final(found):
            if len(stages) == 1:
                found = optimize(stages[0].formulas, inputs, self._settings, unfused)
            else:
                found = Chain(stages, inputs, self._settings)
            self._retries += not found.is_settled
            _keep(self._optimized, key, found)
        return found


def _keep(kept: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(kept) >= _MOST_KEPT:
        kept.clear()
    kept[key] = value
