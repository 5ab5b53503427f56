"""LLVM's types and instructions for the kernel IR's values.

A complex vector interleaves real and imaginary parts, as memory does. A half is held as its bits.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ust.formats.dtypes import BOOL, FLOAT32, DType, is_bfloat16, is_half

from ..kernel.nodes import INDEX, Type, Var
from ..kernel.operators import COMPARISONS, DROPPED, OPERATORS, real_type, rounds_twice

UINT8, UINT32, FLOAT64 = map(np.dtype, ("uint8", "uint32", "float64"))
_FLOATS = {4: "float", 8: "double"}
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "divide": "div"}
_INTRINSICS = {name: name for name in ("fma", "sqrt", "copysign", "floor", "ceil", "trunc", "rint")}
_INTRINSICS |= {"abs": "fabs", "muladd": "fmuladd"}


class Value(NamedTuple):
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{type_name(self.type)} {self.name}"

    def viewed(self, type: Type) -> "Value":
        """The same register, under another type that LLVM spells the same."""
        return Value(type, self.name)


def parts(type: Type) -> Type:
    """The type's real numbers."""
    if type.dtype.kind == "c":
        return Type(real_type(type.dtype), 2 * type.lanes)
    return type


def element_name(dtype: DType) -> str:
    if dtype.kind == "f" and not is_half(dtype):
        return _FLOATS[dtype.itemsize]
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def vector_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes > 1 else element


def type_name(type: Type) -> str:
    dtype, lanes = parts(type)
    return vector_of(element_name(dtype), lanes)


def suffix(type: Type) -> str:
    """How the name of an intrinsic spells a type."""
    element = element_name(type.dtype).replace("float", "f32").replace("double", "f64")
    return f"v{type.lanes}{element}" if type.lanes > 1 else element


def literal(type: Type, numbers: Sequence[Any]) -> Value:
    """A constant whose lanes repeat `numbers`."""
    dtype, lanes = parts(type)
    values = np.resize(np.array(numbers, type.dtype), type.lanes)
    if element_name(dtype).startswith("i"):
        words = list(map(str, values.view(f"i{dtype.itemsize}")))
    else:
        words = [f"0x{struct.pack('>d', part).hex()}" for part in values.view(dtype)]
    if lanes == 1:
        return Value(type, words[0])
    if not any(values.tobytes()):
        return Value(type, "zeroinitializer")
    return Value(type, f"<{', '.join(f'{element_name(dtype)} {word}' for word in words)}>")


class Instructions:
    """The body of one function."""

    def __init__(self) -> None:
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}

    def fresh(self, hint: str = "t") -> str:
        return f"{hint}.{len(self.lines)}"

    def emit(self, instruction: str) -> str:
        name = f"%{self.fresh()}"
        self.lines.append(f"  {name} = {instruction}")
        return name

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

    def read(self, variable: Var) -> Value:
        loaded = self.emit(f"load {type_name(variable.type)}, ptr %{variable.name}")
        return Value(variable.type, loaded)

    def write(self, variable: Var, value: Value) -> None:
        self.lines.append(f"  store {value}, ptr %{variable.name}")

    def call(self, returns: str, function: str, *arguments: object) -> str:
        types = (str(argument).rpartition(" ")[0] for argument in arguments)
        known = (type_name(a.type) if isinstance(a, Value) else t for a, t in zip(arguments, types))
        self.declarations[function] = f"declare {returns} @{function}({', '.join(known)})"
        instruction = f"call {returns} @{function}({', '.join(map(str, arguments))})"
        if returns == "void":
            self.lines.append(f"  {instruction}")
            return ""
        return self.emit(instruction)

    def intrinsic(self, name: str, first: Value, *rest: object) -> Value:
        function = f"llvm.{name}.{suffix(first.type)}"
        return Value(first.type, self.call(type_name(first.type), function, first, *rest))

    def binary(self, opcode: str, left: Value, right: Value | int) -> Value:
        right = right if isinstance(right, Value) else literal(left.type, [right])
        type = Type(BOOL, left.type.lanes) if " " in opcode else left.type
        return Value(type, self.emit(f"{opcode} {left}, {right.name}"))

    def convert(self, opcode: str, value: Value, dtype: DType) -> Value:
        type = Type(dtype, value.type.lanes)
        return Value(type, self.emit(f"{opcode} {value} to {type_name(type)}"))

    def pick(self, value: Value, lanes: Iterable[int], other: Value | None = None) -> Value:
        """Some lanes of `value`, and of `other` after it."""
        chosen = list(lanes)
        result = Type(value.type.dtype, len(chosen))
        if result.dtype.kind == "c":
            pairs = (2 * lane + part for lane in chosen for part in (0, 1))
            first, second = (each.viewed(parts(each.type)) for each in (value, other or value))
            return self.pick(first, pairs, second).viewed(result)
        if len(chosen) == 1:
            return Value(result, self.emit(f"extractelement {value}, i32 {chosen[0]}"))
        sources = ", ".join(self._vector(each) for each in (value, other or value))
        order = literal(Type(UINT32, len(chosen)), chosen)
        return Value(result, self.emit(f"shufflevector {sources}, {order}"))

    def _vector(self, value: Value) -> str:
        if value.type.lanes > 1:
            return str(value)
        single = f"<1 x {type_name(value.type)}>"
        return f"{single} {self.emit(f'insertelement {single} poison, {value}, i32 0')}"

    def joined(self, pieces: Sequence[Value]) -> Value:
        half = len(pieces) // 2
        if not half:
            return pieces[0]
        lanes = range(len(pieces) * pieces[0].type.lanes)
        return self.pick(self.joined(pieces[:half]), lanes, self.joined(pieces[half:]))

    def spread_lane(self, vector: Value, number: int, lanes: int) -> Value:
        """Repeat the vector, which a load does for free, and then shuffle within each repeat."""
        width = vector.type.lanes
        if vector.type.dtype.kind != "f" or is_half(vector.type.dtype) or lanes % width:
            return self.pick(vector, [number] * lanes)
        # The fence keeps LLVM from turning the two steps back into a load for each lane.
        repeated = self.pick(vector, (n % width for n in range(lanes)))
        repeated = self.intrinsic("arithmetic.fence", repeated)
        return self.pick(repeated, (n - n % width + number for n in range(lanes)))

    def lanes_below(self, count: Value, lanes: int) -> Value:
        """A mask, compared in 32 bits so that it takes one register."""
        least, most = literal(count.type, [0]), literal(count.type, [lanes])
        limit = self.cast(self.apply("min", self.apply("max", count, least), most), UINT32)
        numbers = literal(Type(UINT32, lanes), range(lanes))
        return self.binary("icmp slt", numbers, self.pick(limit, [0] * lanes))

    def for_parts(self, mask: Value, type: Type) -> Value:
        """A value for each lane of `type`, repeated for both parts if that is complex."""
        if type.dtype.kind != "c":
            return mask
        return self.pick(mask, (part // 2 for part in range(2 * type.lanes)))

    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        condition = self.for_parts(condition, chosen.type)
        return Value(chosen.type, self.emit(f"select {condition}, {chosen}, {otherwise}"))

    def apply(self, operator: str, *operands: Value) -> Value:
        left, right, kind = operands[0], operands[-1], operands[0].type.dtype.kind
        sign = "s" if kind == "i" else "u"
        match operator:
            case "select" | "rarely":
                return self.select(*operands)
            case "mul" if kind == "c":
                return self._complex_product(left, right)
            case _ if operator in _ARITHMETIC:
                return self.binary("f" * (kind in "fc") + _ARITHMETIC[operator], left, right)
            case _ if operator in _INTRINSICS:
                return self.intrinsic(_INTRINSICS[operator], *operands)
            case _ if operator in COMPARISONS and kind == "f":
                on_nan = "u" if operator == "ne" else "o"
                return self.binary(f"fcmp {on_nan}{operator}", left, right)
            case _ if operator in COMPARISONS:
                return self.binary(f"icmp {sign * (operator[0] == 'l')}{operator}", left, right)
            case "and" | "or" | "xor" | "shl":
                return self.binary(operator, left, right)
            case "neg":
                return Value(left.type, self.emit(f"fneg {left}"))
            case "min" | "max":
                return self.intrinsic(sign + operator, *operands)
            case "real" | "imag":
                every = left.viewed(parts(left.type))
                return self.pick(every, range(operator == "imag", every.type.lanes, 2))
            case "complex":
                return self._complex(left, right)
            case "as_bits" | "from_bits":
                return self.convert("bitcast", left, OPERATORS[operator].result(left.type.dtype))
            case "lowest_bit":
                return self.intrinsic("cttz", left, "i1 false")
            case "shr":
                return self.binary("ashr" if kind == "i" else "lshr", left, right)
            case "quotient":
                return self.binary(f"{sign}div", left, right)
            case "div":
                return self._floor_quotient(left, right)
            case "mod":
                multiple = self.binary("mul", self._floor_quotient(left, right), right)
                return self.binary("sub", left, multiple)
        raise TypeError(f"a CPU has no {operator} of {left.type.dtype}")

    def call_each_lane(self, function: str, returns: Type, *arguments: Value) -> Value:
        def in_lane(n: int) -> Value:
            scalars = (self.pick(each, [n]) if returns.lanes > 1 else each for each in arguments)
            result = self.call(element_name(returns.dtype), function, *scalars)
            return Value(Type(returns.dtype), result)

        return self.joined(list(map(in_lane, range(returns.lanes))))

    def _complex(self, real: Value, imaginary: Value) -> Value:
        dtype, lanes = real.type
        pairs = self.pick(real, (n // 2 + n % 2 * lanes for n in range(2 * lanes)), imaginary)
        return pairs.viewed(Type(OPERATORS["complex"].result(dtype), lanes))

    def _floor_quotient(self, left: Value, divisor: Value) -> Value:
        """Divisors are positive, so a negative x gives the complement of ~x / divisor."""
        if divisor.name.isdigit() and int(divisor.name).bit_count() == 1:
            return self.binary("ashr", left, int(divisor.name).bit_length() - 1)
        sign = self.binary("ashr", left, 63)
        quotient = self.binary("udiv", self.binary("xor", left, sign), divisor)
        return self.binary("xor", quotient, sign)

    def _complex_product(self, left: Value, right: Value) -> Value:
        type = parts(left.type)
        a, b, every = left.viewed(type), right.viewed(type), range(type.lanes)
        straight = self.binary("fmul", self.pick(a, (n & ~1 for n in every)), b)
        swapped = self.pick(b, (n ^ 1 for n in every))
        crossed = self.binary("fmul", self.pick(a, (n | 1 for n in every)), swapped)
        real, imaginary = (self.binary(opcode, straight, crossed) for opcode in ("fsub", "fadd"))
        return self.pick(real, (n + n % 2 * type.lanes for n in every), imaginary).viewed(left.type)

    def lane_sum(self, value: Value) -> Value:
        while half := value.type.lanes // 2:
            halves = self.pick(value, range(half)), self.pick(value, range(half, 2 * half))
            value = self.apply("or" if value.type.dtype == BOOL else "add", *halves)
        return value

    def compressed(self, value: Value, mask: Value) -> Value:
        """The lanes that are on, moved to the front. LLVM aborts on lanes narrower than 32 bits."""
        if value.type.dtype.itemsize < 4:
            wide = self.compressed(self.convert("zext", value, UINT32), mask)
            return self.convert("trunc", wide, value.type.dtype)
        rest = f"{type_name(value.type)} undef"
        return self.intrinsic("experimental.vector.compress", value, mask, rest)

    def lane_scan(self, value: Value) -> Value:
        lanes, nothing = value.type.lanes, literal(value.type, [0])
        for apart in (1 << n for n in range((lanes - 1).bit_length())):
            shifted = self.pick(nothing, range(lanes - apart, 2 * lanes - apart), value)
            value = self.binary("add", value, shifted)
        return value

    def bits_as_mask(self, word: Value, lanes: int) -> Value:
        type, low = Type(BOOL, lanes), word.name
        if lanes < 64:
            low = self.emit(f"trunc {word} to i{lanes}")
        return Value(type, self.emit(f"bitcast i{lanes} {low} to {type_name(type)}"))

    def lane_bits(self, mask: Value) -> Value:
        bits = f"i{mask.type.lanes}"
        word = self.emit(f"bitcast {mask} to {bits}")
        return Value(INDEX, word if bits == "i64" else self.emit(f"zext {bits} {word} to i64"))

    def any_lane(self, mask: Value) -> Value:
        """Whether a lane is on, which is taken to be unlikely."""
        some = self.binary("icmp ne", self.lane_bits(mask), 0) if mask.type.lanes > 1 else mask
        return self.intrinsic("expect", some, "i1 false")

    def cast(self, value: Value, dtype: DType) -> Value:
        source, lanes = value.type
        if source == dtype:
            return value
        if is_half(source):
            return self.cast(self._from_half(value), dtype)
        if rounds_twice(source, dtype):
            value = self._rounded_to_odd(self.cast(value, FLOAT64))
        if is_half(dtype):
            return self._to_half(self.cast(value, FLOAT32), dtype)
        if source.kind == dtype.kind == "c":
            every = self.cast(value.viewed(parts(value.type)), real_type(dtype))
            return every.viewed(Type(dtype, lanes))
        if source.kind == "c":
            real = self.cast(self.apply("real", value), dtype)
            if dtype != BOOL:
                return real
            return self.binary("or", real, self.cast(self.apply("imag", value), dtype))
        if dtype.kind == "c":
            real = self.cast(value, real_type(dtype))
            return self._complex(real, literal(real.type, [0]))
        if dtype == BOOL:
            return self.binary("fcmp une" if source.kind == "f" else "icmp ne", value, 0)
        if source.kind == "f" and dtype.kind in "iu":
            return self._saturated(value, dtype)
        if source.kind == "f":
            opcode = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
            return self.convert(opcode, value, dtype)
        if dtype.kind == "f":
            return self.convert("sitofp" if source.kind == "i" else "uitofp", value, dtype)
        if element_name(source) == element_name(dtype):
            return value.viewed(Type(dtype, lanes))
        if dtype.itemsize < source.itemsize:
            return self.convert("trunc", value, dtype)
        return self.convert("sext" if source.kind == "i" else "zext", value, dtype)

    def _saturated(self, value: Value, dtype: DType) -> Value:
        """LLVM's own saturating conversion takes a vector apart."""
        limits = np.iinfo(dtype)
        whole = self.convert("fptosi" if dtype.kind == "i" else "fptoui", value, dtype)
        for test, bound, end in (
            ("ole", limits.min, limits.min),
            ("oge", limits.max + 1, limits.max),
            ("uno", 0, 0),
        ):
            beyond = self.binary(f"fcmp {test}", value, bound)
            whole = self.select(beyond, literal(whole.type, [end]), whole)
        return whole

    def _rounded_to_odd(self, value: Value) -> Value:
        bits = self.apply("as_bits", value)
        carried = self.binary("add", self.binary("and", bits, DROPPED), DROPPED)
        kept = self.binary("and", self.binary("or", bits, carried), ~DROPPED)
        return self.apply("from_bits", kept)

    def _from_half(self, value: Value) -> Value:
        if is_bfloat16(value.type.dtype):
            bits = self.binary("shl", self.convert("zext", value, UINT32), 16)
            return self.convert("bitcast", bits, FLOAT32)
        half, wide = vector_of("half", value.type.lanes), Type(FLOAT32, value.type.lanes)
        number = self.emit(f"bitcast {value} to {half}")
        return Value(wide, self.emit(f"fpext {half} {number} to {type_name(wide)}"))

    def _to_half(self, value: Value, dtype: DType) -> Value:
        narrow = Type(dtype, value.type.lanes)
        if not is_bfloat16(dtype):
            half = vector_of("half", narrow.lanes)
            rounded = self.emit(f"fptrunc {value} to {half}")
            return Value(narrow, self.emit(f"bitcast {half} {rounded} to {type_name(narrow)}"))
        # To nearest, ties to even; a NaN's bits could round to infinity.
        bits = self.convert("bitcast", value, UINT32)
        bias = self.binary("add", self.binary("and", self.binary("lshr", bits, 16), 1), 0x7FFF)
        rounded_bits = self.binary("lshr", self.binary("add", bits, bias), 16)
        upper = self.convert("trunc", rounded_bits, dtype)
        return self.select(self.binary("fcmp uno", value, value), literal(narrow, [np.nan]), upper)
