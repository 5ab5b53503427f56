"""Loads and stores as LLVM IR, each in the cheapest form that its index and its mask allow."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

from ust.formats.dtypes import BOOL, INT64

from ..kernel.algebra import cast, first_lanes, lane, lane_count, load, ramp, shuffle
from ..kernel.nodes import (
    ONE,
    TRUE,
    Broadcast,
    Buffer,
    Cast,
    Define,
    Expr,
    LaneScan,
    Load,
    Op,
    Packed,
    Ramp,
    Type,
    Var,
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
from .transposition import transposed

# What a scalar that is masked off is loaded from. Its store goes to a function's `%discarded`.
ABSENT = "@absent = private constant [16 x i8] zeroinitializer, align 16"
_REGISTER_BYTES = 64


class Accesses(Instructions, ABC):
    def __init__(self) -> None:
        super().__init__()
        self.allocations.append("  %discarded = alloca [16 x i8], align 16")
        self.definitions: dict[str, Expr] = {}

    @abstractmethod
    def evaluate(self, expression: Expr) -> Value: ...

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
        lanes = index.type.lanes
        result = Var(self.fresh("strided"), mutable=True, type=_in_memory(buffer, index))
        self.allocate(result, literal(result.type, [0]))
        with self.branch("alternate", partial(self.evaluate, index.stride.equals(2)), False):
            wide, wanted = result.type._replace(lanes=2 * lanes), self.mask(mask, result.type)
            order = (lanes if n % 2 else n // 2 for n in range(2 * lanes))
            evens = self.pick(wanted, order, literal(wanted.type, [False]))
            both = self.load_masked(wide, self.address(buffer, index.base, TRUE, "")[0], evens)
            self.write(result, self.pick(both, range(0, 2 * lanes, 2)))
        with self.branch("apart", partial(self.evaluate, index.stride.differs(2)), False):
            self.write(result, self.load_plainly(buffer, index, mask))
        return self.read(result)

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
                scalars = tuple(self.in_lane(each, n) for each in operands)
                return Op(operator, scalars, type=Type(vector.type.dtype))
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
            alignment = f"i32 {real.dtype.itemsize}"
            self.call("void", function, value, address, alignment, self.mask(mask, type))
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
