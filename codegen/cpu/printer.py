"""Kernels as LLVM IR."""

import itertools
from collections import ChainMap
from collections.abc import Iterable
from functools import partial

from ust.formats.dtypes import INT64

from ..functions import VECTORISED, definition
from ..kernel.algebra import broadcast, cast
from ..kernel.nodes import (
    INDEX,
    THREAD,
    TRUE,
    Assign,
    Block,
    Broadcast,
    Buffer,
    Call,
    Cast,
    Const,
    Define,
    Expr,
    For,
    If,
    Kernel,
    Lane,
    LaneBits,
    LaneCount,
    LaneScan,
    LaneSum,
    Load,
    Op,
    Packed,
    Prefetch,
    Ramp,
    Shuffle,
    Store,
    Var,
    While,
)
from .accesses import ABSENT, Accesses
from .instructions import (
    Instructions,
    Value,
    literal,
)
from .transposition import neighbouring_loads

ENTRY = "task"


def kernel_module(kernel: Kernel) -> str:
    """A module whose entry takes a task's row of arguments, the memories, and the thread.

    In the row, each argument is a memory's number, and then a buffer's offset or a scalar's limit.
    """
    entry = Instructions()

    def element(type: str, start: str, index: object) -> str:
        return entry.emit(f"getelementptr {type}, ptr {start}, i64 {index}")

    words = (entry.emit(f"load i64, ptr {element('i64', '%row', n)}") for n in itertools.count())
    arguments = []
    for parameter in kernel.parameters:
        if parameter == THREAD:
            arguments.append("i64 %thread")
            continue
        memory, word = element("ptr", "%memories", next(words)), next(words)
        if isinstance(parameter, Buffer):
            start = entry.emit(f"load ptr, ptr {memory}")
            arguments.append(f"ptr {element(f'[{parameter.dtype.itemsize} x i8]', start, word)}")
        else:
            given = entry.emit(f"load i64, ptr {memory}")
            is_less = entry.emit(f"icmp slt i64 {given}, {word}")
            arguments.append(f"i64 {entry.emit(f'select i1 {is_less}, i64 {given}, i64 {word}')}")
    entry.emit(f"call i64 @{kernel.name}({', '.join(arguments)})")
    head = f"define void @{ENTRY}(ptr %row, ptr %memories, i64 %thread) #0 {{"
    return module([kernel], "\n".join([head, *entry.lines, "  ret void", "}"]))


def module(kernels: Iterable[Kernel], written: str) -> str:
    """The kernels as internal functions, beside some that are already `written`."""
    functions = [_Function(kernel) for kernel in kernels]
    text = "\n\n".join([*(function.text for function in functions), written])
    declarations = {
        name: line for function in functions for name, line in function.declarations.items()
    }
    defined = {
        line.partition("@")[2].partition("(")[0]
        for line in text.splitlines()
        if line.startswith("define")
    }
    return "\n".join(
        [
            text,
            "",
            *(line for name, line in declarations.items() if name not in defined),
            ABSENT,
            'attributes #0 = { nounwind "min-legal-vector-width"="512" }',
            "",
        ]
    )


class _Function(Accesses):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.values: dict[str, Value] = {}
        # Inside an operator's definition, the values of its parts so far, by their identity.
        self.shared: ChainMap[int, Value] | None = None
        self.block(kernel.body)
        parameters = (
            f"{'ptr noalias' if isinstance(each, Buffer) else 'i64'} %{each.name}"
            for each in kernel.parameters
        )
        head = f"define internal i64 @{kernel.name}({', '.join(parameters)}) #0 {{"
        self.text = "\n".join([head, *self.allocations, *self.lines, "  ret i64 0", "}"])

    def block(self, block: Block) -> None:
        runs, loaded = neighbouring_loads(block), dict[str, Value]()
        for statement in block:
            match statement:
                case Define(variable, value) if not variable.mutable:
                    if run := runs.get(variable.name):
                        loaded.update(self.load_together(run))
                    self.values[variable.name] = loaded.get(variable.name) or self.evaluate(value)
                    self.definitions[variable.name] = value
                case Define(variable, value):
                    self.allocate(variable, self.evaluate(value))
                case Assign(variable, value):
                    self.write(variable, self.evaluate(value))
                case Store(buffer, index, value, mask, atomic=False):
                    self.store(buffer, index, self.evaluate(value), mask)
                case Prefetch(buffer, index):
                    address, _ = self.address(buffer, index, TRUE, "")
                    self.call("void", "llvm.prefetch.p0", address, "i32 0", "i32 3", "i32 1")
                case For(variable, start, stop, step, body):
                    counter = Var(variable.name, mutable=True, type=INDEX)
                    self.allocate(counter, self.evaluate(start))
                    with self.branch(variable.name, partial(self.evaluate, counter < stop), True):
                        now = self.values[variable.name] = self.evaluate(counter)
                        self.block(body)
                        self.write(counter, Value(INDEX, self.emit(f"add nsw {now}, {step}")))
                case While(condition, body) | If(condition, body):
                    test = partial(self.evaluate, condition)
                    with self.branch("branch", test, repeats=isinstance(statement, While)):
                        self.block(body)
                case _:
                    raise TypeError(f"a CPU has no {statement}")

    def evaluate(self, expression: Expr) -> Value:
        if self.shared is None:
            return self._evaluate(expression)
        if id(expression) not in self.shared:
            self.shared[id(expression)] = self._evaluate(expression)
        return self.shared[id(expression)]

    def operate(self, operator: str, *operands: Value) -> Value:
        defined = definition(VECTORISED, operator, *operands[0].type)
        if defined is None:
            return self.apply(operator, *operands)
        outer, self.shared = self.shared, ChainMap(dict(zip(map(id, defined.parameters), operands)))
        result = self.evaluate(defined.value)
        self.shared = outer
        return result

    def rarely(self, condition: Expr, unusual: Expr, usual: Expr) -> Value:
        """A choice that computes `unusual` only when some lane needs it."""
        chosen, common = self.evaluate(condition), self.evaluate(usual)
        result = Var(self.fresh("choice"), mutable=True, type=usual.type)
        self.allocate(result, common)
        outer = self.shared
        self.shared = outer and outer.new_child()
        with self.branch("rarely", partial(self.any_lane, chosen), repeats=False):
            self.write(result, self.select(chosen, self.evaluate(unusual), common))
        self.shared = outer
        return self.read(result)

    def _evaluate(self, expression: Expr) -> Value:
        type = expression.type
        match expression:
            case Const(value) | Broadcast(Const(value)):
                return literal(type, [value])
            case Var(mutable=True):
                return self.read(expression)
            case Var(name):
                return self.values.get(name, Value(type, f"%{name}"))
            case Op("ne") if word := _word_of(expression):
                return self.bits_as_mask(self.evaluate(word), type.lanes)
            case Op("lt", (Ramp(base, Const(1)), Broadcast(stop))):
                return self.lanes_below(self.evaluate(stop - base), type.lanes)
            case Op("rarely", operands):
                return self.rarely(*operands)
            case Op(operator, operands):
                return self.operate(operator, *map(self.evaluate, operands))
            case Cast(value):
                return self.cast(self.evaluate(value), type.dtype)
            case Broadcast(Lane(vector, number)):
                return self.spread_lane(self.evaluate(vector), number, type.lanes)
            case Broadcast(value):
                return self.pick(self.evaluate(value), [0] * type.lanes)
            case Ramp(base, stride):
                first, apart = (self._evaluate(broadcast(e, type.lanes)) for e in (base, stride))
                offsets = self.binary("mul", apart, literal(type, range(type.lanes)))
                return self.binary("add", first, offsets)
            case Lane(value, number):
                return self.pick(self.evaluate(value), [number])
            case Shuffle(first, second, picks):
                return self.pick(self.evaluate(first), picks, self.evaluate(second))
            case Packed(base, mask):
                return self.evaluate(base - 1 + LaneScan(cast(mask, INT64), type=type))
            case LaneScan(value):
                return self.lane_scan(self.evaluate(value))
            case LaneSum(value) if type == INDEX:  # of indices, which `load` takes a lane at a time
                sums = LaneScan(value, type=value.type)
                return self.evaluate(self.in_lane(sums, value.type.lanes - 1))
            case LaneSum(value):
                return self.lane_sum(self.evaluate(value))
            case LaneCount(mask):
                return self.intrinsic("ctpop", self.lane_bits(self.evaluate(mask)))
            case LaneBits(mask):
                return self.lane_bits(self.evaluate(mask))
            case Load(buffer, index, mask):
                return self.load(buffer, index, mask)
            case Call(function, arguments):
                return self.call_each_lane(function, type, *map(self.evaluate, arguments))
        raise TypeError(expression)


def _word_of(mask: Expr) -> Expr | None:
    """The scalar whose low bits are the mask's lanes, if it is written so."""
    match mask:
        case Op("ne", (Op("and", (shifted, Broadcast(Const(1)))), Broadcast(Const(0)))):
            match shifted:
                case Op("shr", (Broadcast(word), Ramp(base, Const(1)))):
                    return word >> base
    return None
