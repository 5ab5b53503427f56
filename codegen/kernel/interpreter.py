"""The meaning of a kernel, written in NumPy, with every access checked.

A wrong answer that the interpreter shares comes from lowering; any other, from a printer.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ust.formats.dtypes import Array

from .nodes import (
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
    Lane,
    LaneBits,
    LaneCount,
    LaneScan,
    LaneSum,
    Load,
    Op,
    Packed,
    Ramp,
    Shuffle,
    Store,
    Tile,
    TileProduct,
    Var,
    While,
)
from .operators import OPERATORS, converted


def interpret(kernel: Kernel, arguments: Mapping[str, int | tuple[Array, int]]) -> None:
    """A buffer's argument is a flat array, and the place in it of the buffer's element 0."""
    with np.errstate(all="ignore"):
        _Machine(dict(arguments)).run(kernel.body)


class _Machine:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def run(self, block: Block) -> None:
        for statement in block:
            match statement:
                case Define(variable, value) | Assign(variable, value):
                    self.values[variable.name] = self.evaluate(value)
                case Store(buffer, index, value, mask, atomic=True):
                    memory, places, active = self.access(buffer, index, mask)
                    np.add.at(memory, places, self.evaluate(value)[active])
                case Store(buffer, index, value, mask):
                    memory, places, active = self.access(buffer, index, mask)
                    memory[places] = self.evaluate(value)[active]
                case For(variable, start, stop, step, body):
                    for count in range(self.evaluate(start)[0], self.evaluate(stop)[0], step):
                        self.values[variable.name] = count
                        self.run(body)
                case While(condition, body):
                    while self.evaluate(condition)[0]:
                        self.run(body)
                case If(condition, body) if self.evaluate(condition)[0]:
                    self.run(body)

    def access(self, buffer: Buffer, index: Expr, mask: Expr) -> tuple[Array, Array, Array]:
        active = np.broadcast_to(self.evaluate(mask), index.type.lanes)
        return *self.checked(buffer, self.evaluate(index)[active]), active

    def checked(self, buffer: Buffer, indices: Array) -> tuple[Array, Array]:
        memory, origin = self.values[buffer.name]
        places = origin + indices
        if ((places < 0) | (places >= len(memory))).any():
            raise IndexError(f"{buffer.name}[{places - origin}] is out of bounds")
        return memory, places

    def matrix(self, tile: Tile, height: int, width: int) -> Array:
        rows, columns = np.indices((height, width))
        inside = (rows < self.evaluate(tile.rows)) & (columns < self.evaluate(tile.columns))
        corner, down, across = map(
            self.evaluate, (tile.corner, tile.row_stride, tile.column_stride)
        )
        indices = corner + rows * down + columns * across
        memory, places = self.checked(tile.buffer, indices[inside])
        matrix = np.zeros((height, width), tile.buffer.dtype)
        matrix[inside] = memory[places]
        return matrix

    def evaluate(self, expression: Expr) -> Array:
        """An array with an element for each lane."""
        lanes = np.empty(expression.type.lanes, expression.type.dtype)
        lanes[...] = self._compute(expression)
        return lanes

    def _compute(self, expression: Expr) -> Any:
        match expression:
            case Const(value):
                return value
            case Var(name):
                return self.values[name]
            case Op(operator, operands):
                return OPERATORS[operator].function(*map(self.evaluate, operands))
            case Cast(value):
                return converted(self.evaluate(value), expression.type.dtype)
            case Broadcast(value):
                return self.evaluate(value)
            case Ramp(base, stride):
                numbers = np.arange(expression.type.lanes)
                return self.evaluate(base) + numbers * self.evaluate(stride)
            case Lane(value, number):
                return self.evaluate(value)[number]
            case Shuffle(first, second, picks):
                return np.concatenate([self.evaluate(first), self.evaluate(second)])[list(picks)]
            case Packed(base, mask):
                return self.evaluate(base) + self.evaluate(mask).cumsum() - 1
            case LaneScan(value):
                return self.evaluate(value).cumsum()
            case LaneSum(value):
                lanes = self.evaluate(value)
                while len(lanes) > 1:
                    lanes = np.add(*np.split(lanes, 2))
                return lanes
            case LaneCount(mask):
                return self.evaluate(mask).sum()
            case LaneBits(mask):
                return (1 << np.flatnonzero(self.evaluate(mask))).sum()
            case TileProduct(addend, left, right, height, depth):
                dtype, width = expression.type.dtype, expression.type.lanes // height
                a, b = self.matrix(left, height, depth), self.matrix(right, depth, width)
                return self.evaluate(addend) + (a.astype(dtype) @ b.astype(dtype)).ravel()
            case Load(buffer, index, mask):
                memory, places, active = self.access(buffer, index, mask)
                loaded = np.zeros(len(active), buffer.dtype)
                loaded[active] = memory[places]
                return loaded
        raise TypeError(f"cannot interpret {expression}")
