"""Several assignments as one kernel, which runs them all on one tile before the next."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ust.formats.axes import Axis, Dimension, Quotient

from ..expression import Assignment
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import THREAD, ZERO, Expr, Kernel
from ..schedule import Schedule
from .loops import Nest
from .operands import Operand, Typing, window_names
from .reduction import emit, nest_for

FIRST_TILE, LAST_TILE = "tiles_start", "tiles_stop"  # a task's, numbered in C order


class Part(NamedTuple):
    assignment: Assignment
    typing: Typing
    schedule: Schedule  # whose windows are the tiled indices that it has


@dataclass(frozen=True)
class Tiled:
    """A tile's size is an argument. Each thread has one tile of the `workspaces`."""

    parts: tuple[Part, ...]
    indices: tuple[Dimension, ...]
    workspaces: frozenset[str]


def size_name(index: Dimension) -> str:
    return f"{index}_tile"


def apart_name(workspace: str) -> str:
    """The distance between two threads' workspaces."""
    return f"{workspace}_apart"


@lru_cache(maxsize=1024)
def lower_tiled(tiled: Tiled) -> Kernel:
    builder = KernelBuilder()
    for tile in builder.count("tile", parameter(FIRST_TILE), parameter(LAST_TILE)):
        windows: dict[Axis, tuple[Expr, Expr]] = {}
        for index in reversed(tiled.indices):
            size, extent = parameter(size_name(index)), parameter(window_names(index)[1])
            count = builder.let("tiles", (extent + size - 1) // size)
            start = builder.let("start", tile % count * size)
            windows[index] = start, builder.let("stop", (start + size).min(extent))
            tile = builder.let("tile", tile // count)
        for part in tiled.parts:
            nest = nest_for(builder, *part)
            _confine(nest, windows)
            for operand in nest.operands.values():
                if operand.name in tiled.workspaces:
                    corner = _corner(nest, operand, windows)
                    shift = THREAD * parameter(apart_name(operand.name)) - corner
                    operand.shift = builder.let("shift", shift)
            emit(nest, part.assignment)
    return builder.finish("fused")


def _confine(nest: Nest, windows: dict[Axis, tuple[Expr, Expr]]) -> None:
    for axis, window in windows.items():
        nest.confine(axis, *window)
    for axis in (loop.axis for loop in nest.schedule.loops):
        if isinstance(axis, Quotient) and axis.whole in windows:
            start, stop = windows[axis.whole]
            nest.confine(axis, start // axis.divisor, (stop + axis.divisor - 1) // axis.divisor)


def _corner(nest: Nest, operand: Operand, windows: dict[Axis, tuple[Expr, Expr]]) -> Expr:
    """Where the tile would start in the whole tensor. A sparse one is tiled only by its root."""
    corner = {index: windows[index][0] if index in windows else ZERO for index in operand.indices}
    position: Expr = ZERO
    if operand.format.is_sparse and operand.axes[0] in windows:
        assert nest.driver is not None
        root, _ = windows[operand.axes[0]]
        position = nest.driver.descend(root, range(1, operand.format.tail), {})
    return operand.value_index(position, dict(corner.items()))
