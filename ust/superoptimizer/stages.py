"""A trace that cuts a deep program into stages, each small enough to search and to compile.

Tracing, searching and compiling all take more than linear time in the size of a formula. Stages
also repeat where a program's layers do, and then share one plan.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from ust.codegen.expression import Access, Expression, Reduce, accesses, transform
from ust.codegen.tracing.symbols import Description, Symbol, Trace
from ust.planner.formulas.formula import Formula

from .. import tracing
from .symbols import Strict

_MOST_REDUCTIONS, _MOST_DEPTH, _MOST_WRITTEN = 12, 48, 2000
_RELUCTANCE = 3  # times these limits, for a value that is sparse or larger than any argument


class Stage(NamedTuple):
    formulas: tuple[Formula, ...]
    reads: tuple[tuple[str, str], ...]  # each operand's name in the formulas, and in the trace
    makes: tuple[str, ...]  # a name for each result

    def operands(self, known: Mapping[str, Any]) -> dict[str, Any]:
        return {own: known[name] for own, name in self.reads}


def result_name(number: int) -> str:
    return f"out{number}"


class StagedTrace(Trace):
    """A value that is cut off becomes a result of one stage, and an operand of later ones."""

    def __init__(self, operands: Sequence[Any]) -> None:
        super().__init__(tracing.library_for(operands).promote, _describe, Strict)
        self.arguments = [self.operand(each) for each in operands]
        dense = (each for each in self.arguments if not each.sparse)
        self._largest = max((math.prod(each.shape) for each in dense), default=1)
        self._cuts: dict[Hashable, Symbol] = {}
        self._made: dict[str, tuple[int, Formula]] = {}  # each with the number of its stage
        self._first_uses: dict[Hashable, int] = {}  # how many stages had ended by then
        self._ended = 0

    def lift(self, value: Any) -> Symbol:
        """Every operation does this to its operands. Entries are no array that could be stored."""
        symbol = super().lift(value)
        if self.within_entries or not symbol.expression.children:
            return symbol
        key = symbol.signature
        if key not in self._cuts and self._is_due(symbol):
            self._cuts[key] = self._cut(symbol)
        return self._cuts.get(key, symbol)

    def stages(self, results: Sequence[Any]) -> tuple[Stage, ...]:
        """Those that the results need."""
        wanted = {}
        for n, result in enumerate(results):
            wanted[result_name(n)] = self._placed(Trace.lift(self, result))
        read = {name for _, formula in wanted.values() for name in _names(formula.value)}
        for name, made in reversed(self._made.items()):
            if name in read:
                wanted[name] = made
                read.update(_names(made[1].value))
        count = 1 + max((number for number, _ in wanted.values()), default=0)
        groups = (tuple((k, v) for k, (at, v) in wanted.items() if at == n) for n in range(count))
        return tuple(map(_stage, range(count), groups))

    def inputs(self, stages: Sequence[Stage]) -> dict[str, Any]:
        """The arrays and numbers that they read, less what they make."""
        names = (name for stage in stages for _, name in stage.reads)
        return {name: self.operands[name] for name in names if name not in self._made}

    def _is_due(self, symbol: Symbol) -> bool:
        """A value that an ended stage has used is stored too, and not computed again."""
        size = _size(symbol.expression)
        first_use = self._first_uses.setdefault(symbol.signature, self._ended)
        if symbol.sparse or math.prod(symbol.shape) > self._largest:
            return size.load >= _RELUCTANCE
        return size.load >= 1 or (first_use < self._ended and bool(size.reductions))

    def _cut(self, symbol: Symbol) -> Symbol:
        number, formula = self._placed(replace(symbol, format=None))
        stored = self.operand(Description(symbol.shape, symbol.dtype, symbol.sparse))
        assert isinstance(stored.expression, Access)
        self._made[stored.expression.operand] = number, formula
        self._ended = max(self._ended, number + 1)
        return stored

    def _placed(self, symbol: Symbol) -> tuple[int, Formula]:
        """In the first stage that has all of its operands."""
        formula = tracing.formula_of(symbol)
        earlier = (self._made[name][0] for name in _names(formula.value) if name in self._made)
        return 1 + max(earlier, default=-1), formula


def _describe(value: Any) -> Description:
    return value if isinstance(value, Description) else tracing.describe(value)


@lru_cache(maxsize=4096)
def _names(value: Expression) -> list[str]:
    return [each.operand for each in accesses(value)]


@lru_cache(maxsize=1024)
def _stage(number: int, results: tuple[tuple[str, Formula], ...]) -> Stage:
    """After the first, a stage numbers its operands, so that equal layers have equal formulas."""
    read = dict.fromkeys(name for _, formula in results for name in _names(formula.value))
    own = {name: f"A{n}" if number else name for n, name in enumerate(read)}

    def renamed(node: Expression) -> Expression:
        return replace(node, operand=own[node.operand]) if isinstance(node, Access) else node

    formulas = (replace(each, value=transform(each.value, renamed)) for _, each in results)
    return Stage(tuple(formulas), tuple(zip(own.values(), own)), tuple(dict(results)))


class _Size(NamedTuple):
    reductions: frozenset[Expression]
    depth: int
    written: int  # nodes, with each shared part written out

    @property
    def load(self) -> float:
        """As a share of what one stage may hold."""
        shares = self.depth / _MOST_DEPTH, self.written / _MOST_WRITTEN
        return max(len(self.reductions) / _MOST_REDUCTIONS, *shares)


@lru_cache(maxsize=4096)
def _size(node: Expression) -> _Size:
    parts = list(map(_size, node.children))
    own = frozenset([node] if isinstance(node, Reduce) else [])
    return _Size(
        own.union(*(each.reductions for each in parts)),
        1 + max((each.depth for each in parts), default=0),
        1 + sum(each.written for each in parts),
    )
