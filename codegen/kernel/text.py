"""Kernels as text for people."""

from collections.abc import Iterator

from .nodes import (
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
    Tile,
    TileProduct,
    Var,
    While,
)

SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "divide": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
}


def text(kernel: Kernel) -> str:
    parameters = ", ".join(
        f"{each.name}: {each.dtype}[]" if isinstance(each, Buffer) else each.name
        for each in kernel.parameters
    )
    return "\n".join([f"kernel {kernel.name}({parameters}):", *_lines(kernel.body, "    "), ""])


def _lines(block: Block, indent: str) -> Iterator[str]:
    for statement in block:
        match statement:
            case Define(variable, value) | Assign(variable, value):
                line = f"{variable.name} = {_text(value)}"
            case Store(buffer, index, value, mask, atomic):
                sign = "atomic +=" if atomic else "="
                line = f"{_element(buffer, index, mask)} {sign} {_text(value)}"
            case Prefetch(buffer, index):
                line = f"prefetch {_element(buffer, index, TRUE)}"
            case For(variable, start, stop, step, _, spread):
                bounds = [_text(start), _text(stop), *[str(step)] * (step > 1)]
                kind = "spread" if spread else "range"
                line = f"for {variable.name} in {kind}({', '.join(bounds)}):"
            case While(condition):
                line = f"while {_text(condition)}:"
            case If(condition):
                line = f"if {_text(condition)}:"
        yield indent + line
        yield from _lines(getattr(statement, "body", ()), indent + "    ")


def _element(buffer: Buffer, index: Expr, mask: Expr) -> str:
    return f"{buffer.name}[{_text(index)}{'' if mask == TRUE else f' where {_text(mask)}'}]"


def _tile(tile: Tile) -> str:
    rows, columns = (_text(each) for each in (tile.rows, tile.columns))
    return f"tile({_element(tile.buffer, tile.corner, TRUE)}, {rows}, {columns})"


def _text(expression: Expr, nested: bool = False) -> str:
    match expression:
        case Const(value):
            return repr(value)
        case Var(name):
            return name
        case Op(operator, (left, right)) if operator in SYMBOLS:
            infix = f"{_text(left, True)} {SYMBOLS[operator]} {_text(right, True)}"
            return f"({infix})" if nested else infix
        case Op(function, operands) | Call(function, operands):
            return f"{function}({', '.join(map(_text, operands))})"
        case Cast(value):
            return f"{expression.type.dtype}({_text(value)})"
        case Broadcast(value):
            return f"x{expression.type.lanes}({_text(value)})"
        case Ramp(base, stride):
            return f"ramp{expression.type.lanes}({_text(base)}, {_text(stride)})"
        case Lane(value, number):
            return f"{_text(value, True)}.{number}"
        case Shuffle(first, second, picks):
            return f"shuffle({_text(first)}, {_text(second)}, {list(picks)})"
        case Packed(base, mask):
            return f"packed({_text(base)}, {_text(mask)})"
        case LaneScan(value):
            return f"lane_scan({_text(value)})"
        case LaneSum(value):
            return f"lane_sum({_text(value)})"
        case LaneCount(mask):
            return f"lane_count({_text(mask)})"
        case LaneBits(mask):
            return f"lane_bits({_text(mask)})"
        case TileProduct(addend, left, right):
            return f"{_text(addend)} + {_tile(left)} @ {_tile(right)}"
        case Load(buffer, index, mask):
            return _element(buffer, index, mask)
    raise TypeError(expression)
