"""Writes a kernel statement by statement, in the shape of the Python that drives it."""

from collections import ChainMap, Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ust.formats.dtypes import BOOL, INT64

from .algebra import (
    access_mask,
    apply,
    bit,
    broadcast,
    cast,
    constant,
    lane_count,
    lane_sum,
    ramp,
    select,
)
from .check import check
from .nodes import (
    INDEX,
    TRUE,
    Assign,
    Block,
    Buffer,
    Call,
    Const,
    Define,
    Expr,
    For,
    If,
    Kernel,
    LaneScan,
    Packed,
    Prefetch,
    Ramp,
    Statement,
    Store,
    Type,
    Var,
    While,
    descendants,
    is_stable,
)


def parameter(name: str) -> Var:
    """A scalar that the kernel is given. A kernel's parameters are those that its body uses."""
    return Var(name, type=INDEX)


class KernelBuilder:
    def __init__(self) -> None:
        self._statements: list[Statement] = []
        self._known: ChainMap[Expr, Var] = ChainMap()
        self._uses: Counter[str] = Counter()
        self._locals: set[Var] = set()

    def let(self, name: str, value: Expr) -> Expr:
        """`value` as it is now. One that cannot change is computed once for all inner scopes."""
        if isinstance(value, Const | Packed) or (isinstance(value, Var) and not value.mutable):
            return value
        if isinstance(value, Ramp):
            return ramp(self.let(name, value.base), value.type.lanes, value.stride)
        if value in self._known:
            return self._known[value]
        variable = self._define(name, value, mutable=False)
        if is_stable(value):
            self._known[value] = variable
        return variable

    def variable(self, name: str, initial: Any) -> Var:
        return self._define(name, constant(initial), mutable=True)

    def assign(self, variable: Var, value: Any) -> None:
        value = broadcast(constant(value, variable.type.dtype), variable.type.lanes)
        self._statements.append(Assign(variable, value))

    def store(
        self, buffer: Buffer, index: Expr, value: Any, mask: Expr = TRUE, atomic: bool = False
    ) -> None:
        value = broadcast(cast(constant(value), buffer.dtype), index.type.lanes)
        self._statements.append(Store(buffer, index, value, access_mask(index, mask), atomic))

    def prefetch(self, buffer: Buffer, index: Expr) -> None:
        self._statements.append(Prefetch(buffer, index))

    # What levels compute with, besides operators

    select, bit = staticmethod(select), staticmethod(bit)

    def index(self, value: Expr) -> Expr:
        return cast(value, INT64)

    def lowest_bit(self, word: Expr) -> Expr:
        return apply("lowest_bit", word)

    def total(self, value: Expr) -> Expr:
        return self.let("total", lane_count(value) if value.type.dtype == BOOL else lane_sum(value))

    def running_sum(self, value: Expr) -> Expr:
        return self.let("sums", LaneScan(value, type=value.type)) if value.type.lanes > 1 else value

    def packed(self, first: Expr, mask: Expr) -> Expr:
        lanes = mask.type.lanes
        return Packed(first, mask, type=Type(INT64, lanes)) if lanes > 1 else first

    def call(self, function: str, *arguments: Any) -> Expr:
        """Call a function from and to 64-bit integers, now."""
        operands = tuple(cast(constant(argument), INT64) for argument in arguments)
        return self.let("result", Call(function, operands, type=INDEX))

    def count(
        self,
        name: str,
        start: Any,
        stop: Any,
        step: int = 1,
        spread: int = 0,
        once: bool = False,
    ) -> Iterator[Expr]:
        """A counted loop: its body is that of a Python `for`. `once` if it cannot repeat."""
        start, stop = constant(start), constant(stop)
        if isinstance(start, Const) and isinstance(stop, Const):
            trips = len(range(start.value, stop.value, step))
            if trips <= 1 and not spread:
                yield from [start] * trips
                return
        if once:
            with self.when(start < stop):
                yield start
            return
        stop, counter = self.let("stop", stop), self._local(name, start, mutable=False)
        with self._block() as body:
            yield counter
        self._statements.append(For(counter, start, stop, step, tuple(body), spread))

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self._block() as body:
            yield
        self._statements.append(While(condition, tuple(body)))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition == TRUE:
            yield
            return
        with self._block() as body:
            yield
        self._statements.append(If(condition, tuple(body)))

    def finish(self, name: str, group: int = 1) -> Kernel:
        body = _without_unused(tuple(self._statements), set())
        used = dict.fromkeys(node for node in descendants(body) if isinstance(node, Buffer | Var))
        # A buffer that one part of a kernel writes, another part may only read.
        written = {node.name for node in used if isinstance(node, Buffer) and node.writable}
        distinct = (n for n in used if n.name not in written or getattr(n, "writable", True))
        given = (node for node in distinct if node not in self._locals)
        parameters = sorted(given, key=lambda node: (isinstance(node, Var), node.name))
        return check(Kernel(name, tuple(parameters), body, group))

    def _define(self, name: str, value: Expr, mutable: bool) -> Var:
        variable = self._local(name, value, mutable)
        self._statements.append(Define(variable, value))
        return variable

    def _local(self, name: str, like: Expr, mutable: bool) -> Var:
        self._uses[name] += 1
        variable = Var(f"{name}_{self._uses[name]}", mutable, type=like.type)
        self._locals.add(variable)
        return variable

    @contextmanager
    def _block(self) -> Iterator[list[Statement]]:
        outer = self._statements, self._known
        self._statements, self._known = [], self._known.new_child()
        yield self._statements
        self._statements, self._known = outer


def _without_unused(block: Block, used: set[str]) -> Block:
    """Drop definitions that nothing reads, so that lowering may compute early just in case."""
    kept: list[Statement] = []
    for statement in reversed(block):
        unread = isinstance(statement, Define) and statement.variable.name not in used
        if unread and not any(isinstance(node, Call) for node in descendants(statement)):
            continue
        head = statement
        if isinstance(statement, For | While | If):
            head = replace(statement, body=())
            statement = replace(statement, body=_without_unused(statement.body, used))
        used.update(node.name for node in descendants(head) if isinstance(node, Var))
        kept.append(statement)
    return tuple(reversed(kept))
