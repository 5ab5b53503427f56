"""Dense blocks as tile products, which a GPU stages in shared memory and gives to tensor cores."""

from collections.abc import Iterator

from ust.formats.axes import Axis, Remainder

from ..expression import Assignment, Expression, accesses
from ..kernel.algebra import ramp, zero
from ..kernel.nodes import ONE, ZERO, Expr, Ramp, Tile, TileProduct, Type
from ..schedule import ScheduleError
from .loops import Nest
from .operands import Operand
from .points import Point


def tile_sums(nest: Nest, assignment: Assignment, term: Expression) -> Iterator[tuple[Point, Expr]]:
    """Each tile of the output, as a point whose lanes cover it, with its sum."""
    *loops, row_loop, depth_loop = nest.schedule.loops
    rows, depth, columns = row_loop.axis, depth_loop.axis, loops[0].axis
    if not (isinstance(rows, Remainder) and isinstance(depth, Remainder)):
        raise ScheduleError("a tile product takes the two axes of a block")
    blocks, builder, width = nest.driver, nest.builder, loops[0].steps[0].lanes
    assert blocks is not None
    (dense,) = (nest.operands[each] for each in accesses(term) if each.operand != blocks.name)
    outer = [loop for loop in loops if loop.axis.dimensions <= set(assignment.output.indices)]
    for (point,) in nest.walk(outer):
        lanes = point.coordinates[columns]
        assert isinstance(lanes, Ramp)
        top, left = point.coordinates[rows.whole // rows.divisor] * rows.divisor, lanes.base
        height, breadth = nest.window(rows.whole)[1] - top, nest.window(columns)[1] - left
        total = builder.variable("sum", zero(Type(assignment.dtype, rows.divisor * width)))
        for (block,) in nest.walk(loops[len(outer) :], [point]):
            near = block.coordinates[depth.whole // depth.divisor] * depth.divisor
            length = nest.window(depth.whole)[1] - near
            first = _tile(blocks, block, {rows: ZERO, depth: ZERO}, height, length)
            second = _tile(dense, block, {depth.whole: near, columns: left}, length, breadth)
            sizes = rows.divisor, depth.divisor
            product = TileProduct(total, first, second, *sizes, type=total.type)
            builder.assign(total, product)
        number = ramp(ZERO, total.type.lanes)
        row, column = builder.let("row", number // width), builder.let("column", number % width)
        coordinates = {**point.coordinates, rows.whole: top + row, columns: left + column}
        mask = builder.let("mask", (row < height) & (column < breadth))
        yield Point(coordinates, mask=mask), total


def _tile(
    operand: Operand, point: Point, corner: dict[Axis, Expr], rows: Expr, columns: Expr
) -> Tile:
    """The matrix that starts at `corner` and runs along its two axes."""
    position = point.span(operand, operand.format.tail - 1).start
    start = operand.value_index(position, {**point.coordinates, **corner})
    origin = dict.fromkeys([*point.coordinates, *corner], ZERO)
    strides = [operand.value_index(ZERO, {**origin, axis: ONE}) for axis in corner]
    return Tile(operand.val, start, strides[0], strides[1], rows, columns)
