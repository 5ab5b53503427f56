"""Kernels as CUDA C++.

The threads of a group all run the scalar code. A vector is dealt among them: each holds the same
number of neighbouring lanes, in a variable or in an array that the compiler keeps in registers.
"""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from itertools import count
from operator import itemgetter

from ..kernel.nodes import (
    ONE,
    TRUE,
    Assign,
    Block,
    Broadcast,
    Buffer,
    Cast,
    Const,
    Define,
    Expr,
    For,
    If,
    Kernel,
    LaneCount,
    LaneScan,
    LaneSum,
    Load,
    Op,
    Packed,
    Ramp,
    Statement,
    Store,
    Tile,
    TileProduct,
    Var,
    While,
    descendants,
    is_stable,
)
from .prelude import prelude
from .scalars import Operations, cast, literal, type_name

WARP = 32
BLOCK = 128  # threads, unless a group needs more
TILE_WIDTH = 128  # the columns of a tile product, and the threads that share it
# Threads that must fit on a multiprocessor, which allows each 64 registers. Left to aim for more
# threads, the assembler spills.
_RESIDENT = 1024


def module(kernels: Sequence[Kernel]) -> str:
    """Each kernel is named by `entry`, with its number."""
    operations = Operations()
    texts = [_Function(each, operations).text(entry(each, n)) for n, each in enumerate(kernels)]
    code = "\n\n".join([*operations.functions.values(), *texts])
    return f"{prelude(code)}\n\n{code}\n"


def entry(kernel: Kernel, number: int = 0) -> str:
    return f"{kernel.name}{number}"


class _Function:
    def __init__(self, kernel: Kernel, operations: Operations) -> None:
        self.kernel, self.group, self.operations = kernel, kernel.group, operations
        self.tiled = any(isinstance(node, TileProduct) for node in descendants(kernel.body))
        self.known: ChainMap[Expr, str] = ChainMap()  # what the lanes have exchanged already
        self.numbers = count(1)

    def text(self, name: str) -> str:
        parameters = ",\n    ".join(map(_parameter, self.kernel.parameters))
        threads = max(BLOCK, self.group)
        bounds = f"__launch_bounds__({threads}, {1 if self.tiled else _RESIDENT // threads})"
        lines = [
            f'extern "C" __global__ void {bounds} {name}(\n    {parameters}) {{',
            *[f"  const int lane = threadIdx.x % {self.group};"] * (self.group > 1),
            *self.block(self.kernel.body),
        ]
        return "\n".join([*lines, "}"])

    def slots(self, expression: Expr) -> int:
        """How many of a value's lanes each thread holds."""
        return max(1, expression.type.lanes // self.group)

    def loads_first(self, block: Block) -> Block:
        """Straight-line code with its loads ahead of its sums, so that they overlap.

        The compiler moves nothing across the branch in `load_run`.
        """
        ranks: dict[str, int] = {}  # 0 for scalars, 1 for vectors, and 2 for what must not move

        def rank(node: object) -> int:
            if isinstance(node, Var):
                return 2 if node.mutable else ranks.get(node.name, 0)
            return 2 if isinstance(node, Buffer) and node.writable else 0

        ranked = []
        for statement in block:
            if not isinstance(statement, Define | Assign):
                return block
            variable = statement.variable
            own = int(self.slots(variable) > 1)
            ranks[variable.name] = max(own, *map(rank, descendants(statement)))
            ranked.append((ranks[variable.name], statement))
        return tuple(statement for _, statement in sorted(ranked, key=itemgetter(0)))

    def block(self, block: Block) -> Iterator[str]:
        self.known = self.known.new_child()
        for statement in self.loads_first(block):
            yield from (f"  {line}" for line in self.ballots(statement))
            match statement:
                case Define(variable, value):
                    lines = self.define(variable, value)
                case Assign(total, TileProduct(addend, left, right, _, depth)) if addend == total:
                    tiles = f"{self.tile(left)}, {self.tile(right)}"
                    lines = [f"tile_product<{depth}>({total.name}, {tiles});"]
                case Assign(variable, value):
                    lines = [self.each(variable, f"{self.value(variable)} = {self.value(value)};")]
                case Store():
                    lines = self.store(statement)
                case For():
                    head = f"for ({self.counting(statement)}) {{"
                    lines = [head, *self.block(statement.body), "}"]
                    if self.tiled and statement.spread:
                        lines.insert(1, "  const unsigned thread = opaque(threadIdx.x);")
                case While(condition, body) | If(condition, body):
                    keyword = "if" if isinstance(statement, If) else "while"
                    lines = [f"{keyword} ({self.value(condition)}) {{", *self.block(body), "}"]
            yield from (f"  {line}" for line in lines)
        self.known = self.known.parents

    def ballots(self, statement: Statement) -> Iterator[str]:
        """Packed indices, ahead of the masked accesses in which only some threads would vote."""
        if isinstance(statement, For | While | If):
            return
        for node in dict.fromkeys(n for n in descendants(statement) if isinstance(n, Packed)):
            if node not in self.known or not is_stable(node):
                name, rank = f"packed{next(self.numbers)}", self.across("lanes_before", node.mask)
                yield f"const index_t {name} = {self.value(node.base)} + {rank};"
                self.known[node] = name

    def across(self, function: str, vector: Expr) -> str:
        """A call in which the threads of a warp exchange their lanes."""
        if not vector.type.lanes == self.group <= WARP:
            raise TypeError(f"{function} needs a thread for each lane, and all in one warp")
        return f"{function}<{self.group}>({self.value(vector)})"

    def each(self, vector: Expr, line: str) -> str:
        return f"EACH({self.slots(vector)}) {line}" if self.slots(vector) > 1 else line

    def define(self, variable: Var, value: Expr) -> list[str]:
        name, declared = variable.name, f"{type_name(variable.type.dtype)} {variable.name}"
        if isinstance(value, LaneScan) and is_stable(value) and not variable.mutable:
            total = LaneSum(value.value, type=value.type._replace(lanes=1))
            self.known[total] = f"from_lane<{self.group}>({name}, {self.group - 1})"
        if self.slots(variable) == 1:
            return [f"{'const ' * (not variable.mutable)}{declared} = {self.value(value)};"]
        filled = self.each(variable, f"{name}[s] = {self.value(value)};")
        if isinstance(value, Load) and (run := self.run(value.buffer, value.index, value.mask)):
            filled = f"load_run({name}, {run});"
        return [f"{declared}[{self.slots(variable)}];", filled]

    def run(self, buffer: Buffer, index: Expr, mask: Expr) -> str | None:
        """The address and the mask of this thread's lanes, if one instruction could move them."""
        slots = self.slots(index)
        contiguous = isinstance(index, Ramp) and index.stride == ONE
        if not (contiguous and 1 < slots <= 16 // buffer.dtype.itemsize):
            return None
        wanted = ", ".join(self.value(mask, str(s)) for s in range(slots))
        return f"{buffer.name} + {self.value(index, '0')}, {{{wanted}}}"

    def store(self, store: Store) -> list[str]:
        buffer, index, mask = store.buffer, store.index, store.mask
        type, place, value = type_name(buffer.dtype), self.value(index), self.value(store.value)
        if store.atomic and index.type.lanes == self.group > 1 and not isinstance(index, Ramp):
            arguments = f"{buffer.name}, {place}, {value}, {self.value(mask)}"
            return [f"segmented_add<{self.group}>({arguments});"]
        if not store.atomic and (run := self.run(buffer, index, mask)):
            declared = f"{type} stored[{self.slots(index)}];"
            filled = self.each(index, f"stored[s] = {value};")
            return ["{", f"  {declared}", f"  {filled}", f"  store_run(stored, {run});", "}"]
        conditions = [self.value(mask)] * (mask != TRUE)
        if index.type.lanes < self.group:
            conditions.append("lane == 0")
        written = f"{buffer.name}[{place}] = stored"
        if store.atomic:
            written = f"atomic_add({buffer.name} + {place}, stored)"
        guard = f"if ({' && '.join(conditions)}) " if conditions else ""
        # The value comes first, since summing lanes takes every thread of the group.
        return [self.each(index, f"{{ const {type} stored = {value}; {guard}{written}; }}")]

    def counting(self, loop: For) -> str:
        name, start, step = loop.variable.name, self.value(loop.start), str(loop.step)
        if loop.spread:
            axis = "xyz"[loop.spread - 1]
            own, groups = f"(index_t)blockIdx.{axis}", f"(index_t)gridDim.{axis}"
            if axis == "x":
                own, groups = f"({own} * blockDim.x + threadIdx.x)", f"{groups} * blockDim.x"
                if self.group > 1:
                    own, groups = f"{own} / {self.group}", f"{groups} / {self.group}"
            scale = "" if loop.step == 1 else f" * {loop.step}"
            start, step = f"{start} + {own}{scale}", f"{groups}{scale}"
        return f"index_t {name} = {start}; {name} < {self.value(loop.stop)}; {name} += {step}"

    def tile(self, tile: Tile) -> str:
        parts = (tile.corner, tile.row_stride, tile.column_stride, tile.rows, tile.columns)
        fields = ", ".join(map(self.value, parts))
        return f"tile_t<{type_name(tile.buffer.dtype)}>{{{tile.buffer.name} + {fields}}}"

    def value(self, expression: Expr, slot: str = "s") -> str:
        """This thread's part of a value: of a vector, the lane in one slot."""
        dtype = expression.type.dtype
        match expression:
            case Const(value):
                return literal(value, dtype)
            case Var(name):
                return f"{name}[{slot}]" if self.slots(expression) > 1 else name
            case Op(operator, operands):
                texts = [self.value(each, slot) for each in operands]
                return self.operations.apply(operator, operands[-1].type.dtype, texts)
            case Cast(value):
                return cast(self.value(value, slot), value.type.dtype, dtype)
            case Broadcast(value):
                return self.value(value)
            case Ramp(base, stride):
                scale = "" if stride == ONE else f" * {self.value(stride)}"
                return f"({self.value(base)} + {self.lane_number(expression, slot)}{scale})"
            case Packed() | LaneSum() if expression in self.known:
                return self.known[expression]
            case LaneScan(value):
                return self.across("group_scan", value)
            case LaneCount(mask):
                return self.across("lanes_on", mask)
            case LaneSum(value):
                own = " + ".join(self.value(value, str(s)) for s in range(self.slots(value)))
                return f"group_sum<{self.group}, {type_name(dtype)}>({own})"
            case Load(buffer) if buffer.immediate:
                return buffer.name
            case Load(buffer, index, mask):
                element = f"{buffer.name}[{self.value(index, slot)}]"
                if mask == TRUE:
                    return element
                return f"({self.value(mask, slot)} ? {element} : {literal(0, dtype)})"
        raise TypeError(f"a GPU has no {expression}")

    def lane_number(self, vector: Expr, slot: str) -> str:
        slots = self.slots(vector)
        if self.tiled:
            return f"tile_lane({slot}, thread)"
        return "lane" if slots == 1 else slot if self.group == 1 else f"(lane * {slots} + {slot})"


def _parameter(parameter: Buffer | Var) -> str:
    if isinstance(parameter, Var):
        return f"index_t {parameter.name}"
    if parameter.immediate:
        return f"{type_name(parameter.dtype)} {parameter.name}"
    qualifier = "" if parameter.writable else "const "
    return f"{qualifier}{type_name(parameter.dtype)}* __restrict__ {parameter.name}"
