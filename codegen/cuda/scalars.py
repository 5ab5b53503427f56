"""Types, numbers and operators as CUDA C++. No operand's text is written twice."""

import math

import numpy as np

from ust.formats.dtypes import BOOL, FLOAT32, INT64, DType, is_half

from ..functions import PORTABLE, Definition, definition
from ..kernel.nodes import Cast, Const, Expr, Op
from ..kernel.operators import CHOICES, OPERATORS, real_type, rounds_twice
from ..kernel.text import SYMBOLS

_FLOAT64 = np.dtype(np.float64)
_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "index_t",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float16": "half_t",
    "bfloat16": "bfloat_t",
    "float32": "float",
    "float64": "double",
    "complex64": "complex_t<float>",
    "complex128": "complex_t<double>",
}
_FUNCTIONS = {"min": "least", "max": "greatest", "div": "floor_div", "mod": "floor_mod"}
_FUNCTIONS |= {name: name for name in ("lowest_bit", "as_bits", "from_bits")}
_FORMS = dict.fromkeys(CHOICES, "({} ? {} : {})") | {"real": "({}).re", "imag": "({}).im"}
_FORMS |= {"neg": "(-({}))", "complex": "from_parts({}, {})"}
_WRAPPING = {"add": "plus({}, {})", "sub": "minus({}, {})", "mul": "times({}, {})"}
_WRAPPING |= {"neg": "minus(0, {})"}
_INFIX = SYMBOLS | {"quotient": "/"}
_BUILT_IN = {"abs": "fabs", "power": "pow", "muladd": "fma"}  # the others have their own names


def type_name(dtype: DType) -> str:
    return _TYPES[dtype.name]


def literal(value: complex, dtype: DType) -> str:
    if dtype == BOOL:
        return str(bool(value)).lower()
    if dtype.name == "int64":
        return "(-9223372036854775807LL - 1)" if value == -(2**63) else f"{value}LL"
    if dtype.kind in "iu":
        return f"({type_name(dtype)}){value}{'ULL' * (dtype.itemsize == 8)}"
    if dtype.kind == "c":
        real, imaginary = (literal(part, real_type(dtype)) for part in (value.real, value.imag))
        return f"from_parts({real}, {imaginary})"
    if is_half(dtype):
        return cast(literal(value, FLOAT32), FLOAT32, dtype)
    if math.isfinite(value.real):
        return repr(float(value.real)) + "f" * (dtype == FLOAT32)
    bits = np.array(value, dtype).view(f"i{dtype.itemsize}")
    return f"from_bits({literal(bits.item(), bits.dtype)})"


def cast(value: str, source: DType, dtype: DType) -> str:
    if source == dtype:
        return value
    if is_half(source):
        return cast(f"widen({value})", FLOAT32, dtype)
    if rounds_twice(source, dtype):
        value, source = f"to_odd({cast(value, source, _FLOAT64)})", _FLOAT64
    if is_half(dtype):
        return f"to_{type_name(dtype)}({cast(value, source, FLOAT32)})"
    if source.kind == dtype.kind == "c":
        return f"({value}).as<{type_name(real_type(dtype))}>()"
    if source.kind == "c":
        real = cast(f"({value}).re", real_type(source), dtype)
        return f"({value}).nonzero()" if dtype == BOOL else real
    if dtype.kind == "c":
        part = real_type(dtype)
        return f"from_parts({cast(value, source, part)}, {literal(0, part)})"
    if source.kind == "f" and dtype.kind in "iu":
        ends = (literal(end, dtype) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        return f"saturated({value}, {', '.join(ends)})"
    return f"({type_name(dtype)}){value}"


class Operations:
    """Writes operators, and keeps the device functions that they call."""

    def __init__(self) -> None:
        self.functions: dict[str, str] = {}  # each after those that it calls

    def apply(self, operator: str, dtype: DType, operands: list[str]) -> str:
        """`dtype` is that of the last operand."""
        if defined := definition(PORTABLE, operator, dtype):
            name = f"{operator}_{dtype.name}"
            if name not in self.functions:
                self.functions[name] = self._function(name, defined)
        elif operator in _WRAPPING and dtype.kind in "iu":
            return cast(_WRAPPING[operator].format(*operands), INT64, dtype)
        elif operator in _FORMS:
            return _FORMS[operator].format(*operands)
        elif operator in _INFIX:
            text = f"({operands[0]} {_INFIX[operator]} {operands[1]})"
            # C++ computes in at least 32 bits.
            narrow = dtype.itemsize < 4 and OPERATORS[operator].result(dtype) == dtype
            return f"({type_name(dtype)}){text}" if narrow else text
        elif operator in _FUNCTIONS:
            name = _FUNCTIONS[operator]
        else:
            name = _BUILT_IN.get(operator, operator) + "f" * (dtype == FLOAT32)
        return f"{name}({', '.join(operands)})"

    def _function(self, name: str, defined: Definition) -> str:
        names = {id(each): each.name for each in defined.parameters}
        lines: list[str] = []

        def written(part: Expr) -> str:
            dtype = part.type.dtype
            match part:
                case _ if id(part) in names:
                    return names[id(part)]
                case Const(value):
                    return literal(value, dtype)
                case Cast(value):
                    text = cast(written(value), value.type.dtype, dtype)
                case Op(operator, operands):
                    text = self.apply(operator, operands[-1].type.dtype, [*map(written, operands)])
            names[id(part)] = f"t{len(lines)}"
            lines.append(f"  const {type_name(dtype)} {names[id(part)]} = {text};")
            return names[id(part)]

        result, returns = written(defined.value), type_name(defined.value.type.dtype)
        given = (f"{type_name(each.type.dtype)} {each.name}" for each in defined.parameters)
        head = f"DEVICE {returns} {name}({', '.join(given)}) {{"
        return "\n".join([head, *lines, f"  return {result};", "}"])
