"""Kernels as LLVM IR."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from ust.formats.dtypes import BOOL, INT64

from ..functions import VECTORISED, definition
from ..kernel.algebra import cast, first_lanes, lane, lane_count, load, ramp, shuffle
from ..kernel.nodes import (
    INDEX,
    ONE,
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
    Type,
    Var,
    While,
    is_stable,
)
from .instructions import (
    UINT8,
    Instructions,
    Value,
    element_name,
    literal,
    parts,
    suffix,
    type_name,
)
from .transposition import neighbouring_loads, transposed

ENTRY = "task"
_REGISTER_BYTES = 64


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
            "@absent = private constant [16 x i8] zeroinitializer, align 16",
            'attributes #0 = { nounwind "min-legal-vector-width"="512" }',
            "",
        ]
    )


class _Function(Instructions):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.values: dict[str, Value] = {}
        self.definitions: dict[str, Expr] = {}
        # Inside an operator's definition, the values of its parts so far, by their identity.
        self.shared: ChainMap[int, Value] | None = None
        self.allocations = ["  %discarded = alloca [16 x i8], align 16"]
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

    @contextmanager
    def branch(self, hint: str, test: Callable[[], Value], repeats: bool) -> Iterator[None]:
        label = self.fresh(hint)
        self.lines += [f"  br label %{label}", f"{label}:"]
        taken = test()
        self.lines += [f"  br {taken}, label %{label}.body, label %{label}.end", f"{label}.body:"]
        yield
        self.lines += [f"  br label %{label}{'' if repeats else '.end'}", f"{label}.end:"]

    def allocate(self, variable: Var, initial: Value) -> None:
        self.allocations.append(f"  %{variable.name} = alloca {type_name(variable.type)}")
        self.write(variable, initial)

    def write(self, variable: Var, value: Value) -> None:
        self.lines.append(f"  store {value}, ptr %{variable.name}")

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
        return self._evaluate(result)

    def _evaluate(self, expression: Expr) -> Value:
        type = expression.type
        match expression:
            case Const(value) | Broadcast(Const(value)):
                return literal(type, [value])
            case Var(name, mutable=True):
                return Value(type, self.emit(f"load {type_name(type)}, ptr %{name}"))
            case Var(name):
                return self.values.get(name, Value(type, f"%{name}"))
            case Op(
                "ne",
                (
                    Op(
                        "and",
                        (Op("shr", (Broadcast(word), Ramp(base, Const(1)))), Broadcast(Const(1))),
                    ),
                    Broadcast(Const(0)),
                ),
            ):
                return self.bits_as_mask(self.evaluate(word >> base), type.lanes)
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
                first, apart = (
                    self.pick(self.evaluate(each), [0] * type.lanes) for each in (base, stride)
                )
                return self.binary(
                    "add", first, self.binary("mul", apart, literal(type, range(type.lanes)))
                )
            case Lane(value, number):
                return self.pick(self.evaluate(value), [number])
            case Shuffle(first, second, picks):
                return self.pick(self.evaluate(first), picks, self.evaluate(second))
            case Packed(base, mask):
                return self.evaluate(base - 1 + LaneScan(cast(mask, INT64), type=type))
            case LaneScan(value):
                return self.lane_scan(self.evaluate(value))
            case LaneSum(value) if type == INDEX:  # of indices, which `load` takes a lane at a time
                return self.evaluate(
                    self.in_lane(LaneScan(value, type=value.type), value.type.lanes - 1)
                )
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

    def mask(self, mask: Expr, type: Type) -> Value:
        """A mask for each real part of `type`."""
        if mask == TRUE:
            return literal(Type(BOOL, parts(type).lanes), [True])
        return self.for_parts(self.evaluate(mask), type)

    def load(self, buffer: Buffer, index: Expr, mask: Expr) -> Value:
        type = _in_memory(buffer, index)
        if isinstance(index, Packed) and mask == index.mask:
            real, (address, _) = parts(type), self.address(buffer, index.base, TRUE, "")
            function = f"llvm.masked.expandload.{suffix(real)}"
            arguments = address, self.mask(mask, type), literal(real, [0])
            expanded = Value(type, self.call(type_name(real), function, *arguments))
            return self.cast(expanded, buffer.dtype)
        if isinstance(index, Ramp) and not _contiguous(index) and _may_alternate(type):
            return self.load_strided(buffer, index, mask)
        return self.load_plainly(buffer, index, mask)

    def load_strided(self, buffer: Buffer, index: Ramp, mask: Expr) -> Value:
        """Every other element is a common stride, and takes two loads and a shuffle."""
        lanes, result = (
            index.type.lanes,
            Var(self.fresh("strided"), True, type=_in_memory(buffer, index)),
        )
        self.allocate(result, literal(result.type, [0]))
        with self.branch("alternate", partial(self.evaluate, index.stride.equals(2)), False):
            wide, wanted = result.type._replace(lanes=2 * lanes), self.mask(mask, result.type)
            order = (lanes if n % 2 else n // 2 for n in range(2 * lanes))
            evens = self.pick(wanted, order, literal(wanted.type, [False]))
            both = self.load_masked(wide, self.address(buffer, index.base, TRUE, "")[0], evens)
            self.write(result, self.pick(both, range(0, 2 * lanes, 2)))
        with self.branch("apart", partial(self.evaluate, index.stride.differs(2)), False):
            self.write(result, self.load_plainly(buffer, index, mask))
        return self._evaluate(result)

    def load_masked(self, type: Type, address: str, mask: Value, scattered: bool = False) -> Value:
        function = _masked("gather" if scattered else "load", type, scattered)
        arguments = address, f"i32 {type.dtype.itemsize}", mask, literal(type, [0])
        return Value(type, self.call(type_name(type), function, *arguments))

    def load_plainly(self, buffer: Buffer, index: Expr, mask: Expr) -> Value:
        type = _in_memory(buffer, index)
        if mask == TRUE and type.lanes > 1 and not _contiguous(index):
            # Plain loads beat the gather instruction, when their indices come from plain loads too.
            return self.joined(
                [self.load(buffer, self.in_lane(index, n), TRUE) for n in range(type.lanes)]
            )
        real, (address, scattered) = parts(type), self.address(buffer, index, mask, "@absent")
        if scattered or (mask != TRUE and type.lanes > 1):
            loaded = self.load_masked(real, address, self.mask(mask, type), scattered).name
        else:
            loaded = self.emit(f"load {type_name(real)}, {address}, align {real.dtype.itemsize}")
        return self.cast(Value(type, loaded), buffer.dtype)

    def load_together(self, run: list[Define]) -> Iterator[tuple[str, Value]]:
        """Each lane's neighbouring elements take one load."""
        first = run[0].value
        assert isinstance(first, Load)
        rows = []
        for n in range(first.type.lanes):
            mask = TRUE if first.mask == TRUE else lane(first.mask, n)
            row = ramp(self.in_lane(first.index, n), len(run))
            rows.append(self.evaluate(load(first.buffer, row, mask)))
        return zip((each.variable.name for each in run), transposed(self, rows))

    def in_lane(self, vector: Expr, n: int) -> Expr:
        """One lane of a vector of indices, computed as a scalar where that gives the same."""
        match vector:
            case Ramp(base, stride):
                return base + stride * n
            case Broadcast(value):
                return value
            case Cast(value):
                return cast(self.in_lane(value, n), vector.type.dtype)
            case Op(operator, operands):
                return Op(
                    operator,
                    tuple(self.in_lane(each, n) for each in operands),
                    type=Type(vector.type.dtype),
                )
            case LaneScan(value):
                return sum((self.in_lane(value, m) for m in range(n)), self.in_lane(value, n))
            case Load(buffer, index, mask) if mask == TRUE:
                return load(buffer, self.in_lane(index, n))
            case Var(name, mutable=False) if is_stable(self.definitions[name]):
                return self.in_lane(self.definitions[name], n)
        return lane(vector, n)

    def store(self, buffer: Buffer, index: Expr, value: Value, mask: Expr) -> None:
        type = _in_memory(buffer, index)
        if isinstance(index, Packed) and mask == index.mask:
            self.store_packed(buffer, index, self.cast(value, type.dtype))
            return
        real, (address, scattered) = parts(type), self.address(buffer, index, mask, "%discarded")
        value = self.cast(value, type.dtype)
        if scattered or (mask != TRUE and type.lanes > 1):
            function = _masked("scatter" if scattered else "store", real, scattered)
            self.call(
                "void",
                function,
                value,
                address,
                f"i32 {real.dtype.itemsize}",
                self.mask(mask, type),
            )
        else:
            # Left alone, LLVM sees that the spare is never read, and makes a branch of the mask.
            kind = "store" if mask == TRUE else "store volatile"
            self.lines.append(f"  {kind} {value}, {address}, align {real.dtype.itemsize}")

    def store_packed(self, buffer: Buffer, index: Packed, value: Value) -> None:
        """A register at a time, and compressed there: straight to memory is very slow on Zen 4."""
        dtype, lanes = value.type
        width, start = min(lanes, _REGISTER_BYTES // max(dtype.itemsize, 4)), index.base
        for first in range(0, lanes, width):
            own = range(first, first + width)
            mask, piece = shuffle(index.mask, index.mask, own), self.pick(value, own)
            packed = self.compressed(piece.viewed(parts(piece.type)), self.mask(mask, piece.type))
            filled = first_lanes(lane_count(mask), width)
            self.store(buffer, ramp(start, width), packed.viewed(piece.type), filled)
            start += lane_count(mask)

    def address(self, buffer: Buffer, index: Expr, mask: Expr, spare: str) -> tuple[str, bool]:
        """A pointer, or one for each real part. A scalar that is masked off uses `spare`."""
        type = _in_memory(buffer, index)
        real, start = parts(type), f"ptr %{buffer.name}"
        element = type_name(Type(type.dtype))
        is_run = isinstance(index, Ramp) and _contiguous(index)
        offsets = self.evaluate(index.base if isinstance(index, Ramp) and is_run else index)
        if offsets.type.lanes == 1:
            pointer = f"ptr {self.emit(f'getelementptr {element}, {start}, {offsets}')}"
            if mask == TRUE or is_run:
                return pointer, False
            choice = f"select {self.evaluate(mask)}, {pointer}, ptr {spare}, !unpredictable !{{}}"
            return f"ptr {self.emit(choice)}", False
        if real != type:
            pairs = self.binary("shl", self.for_parts(offsets, type), 1)
            offsets = self.binary("add", pairs, literal(Type(INT64, real.lanes), [0, 1]))
        pointers = self.emit(f"getelementptr {element_name(real.dtype)}, {start}, {offsets}")
        return f"<{real.lanes} x ptr> {pointers}", True


def _contiguous(index: Expr) -> bool:
    return isinstance(index, Ramp) and index.stride == ONE


def _may_alternate(type: Type) -> bool:
    """Processors with vectors this long have masked loads for such elements."""
    return type.lanes >= (8 if type.dtype.itemsize == 4 else 16) and type.dtype.kind == "f"


def _in_memory(buffer: Buffer, index: Expr) -> Type:
    return Type(UINT8 if buffer.dtype == BOOL else buffer.dtype, index.type.lanes)


def _masked(operation: str, type: Type, scattered: bool) -> str:
    """LLVM 22 dropped these intrinsics' alignment argument, but still reads the older form."""
    return f"llvm.masked.{operation}.{suffix(type)}.{f'v{type.lanes}' * scattered}p0"
