"""Small operands that reach every step of a schedule's loops, and every ragged edge."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ust.codegen.schedule import Loop
from ust.formats.axes import Axis, Dimension, Quotient, Remainder
from ust.formats.dtypes import Array
from ust.formats.storage import Storage, level_sizes

from .nests import Nest, Operand
from .refusals import Fault
from .samples import sample

_LARGEST_BLOCK = 256  # a probe stays inside the first of any larger ones
_MOST_POINTS, _MANY_INDICES = 2**23, 5
_BLOCKED = 24  # coordinates, beyond which two blocks will do
_FEW, _FEW_STORED = 3, 7  # iterations of a loop without steps


class Probe(NamedTuple):
    storages: dict[str, Storage]
    tiles: dict[Dimension, int]


def probes(nest: Nest, loops: tuple[Loop, ...]) -> Iterator[Probe]:
    """One on which each loop takes its first step and has more left, and one too short for that."""
    for is_long in (True, False):
        random = np.random.default_rng(is_long)
        lengths = {loop.axis: _length(nest, loop, is_long) for loop in loops}
        sizes = dict.fromkeys(dict(nest.sizes), 1)
        for axis, length in lengths.items():
            for index in axis.dimensions:
                sizes[index] = max(sizes[index], _extent(axis, length, is_long))
        tiles = {index: sizes[index] for index in sorted(nest.tiled, key=str)}
        sizes |= {index: size + 1 for index, size in tiles.items()}
        fixed = {index: x.extent for x in loops if x.extent for index in x.axis.dimensions}
        sizes = _as_typed(nest, sizes) | fixed
        _check_size(nest, sizes)
        longest = 2 * max(lengths.values(), default=1)
        yield Probe(sample([nest], sizes, partial(_ragged, random, longest), random, {}), tiles)


def _check_size(nest: Nest, sizes: dict[Dimension, int]) -> None:
    points = [math.prod(sizes.values())]
    for name, type, *_ in nest.operands:
        levels = zip(type.format.levels, level_sizes(type.format, nest.shape(name, sizes)))
        points.append(math.prod(size for level, size in levels if level.full or level.fills))
    if max(points) > _MOST_POINTS:
        raise Fault("limit", f"the least operands that test it have over {_MOST_POINTS:,} points")


def _length(nest: Nest, loop: Loop, is_long: bool) -> int:
    first, *rest = (step.size for step in loop.steps)
    few = _FEW_STORED if loop.axis in nest.outline.axes else _FEW
    few = 2 if len(nest.sizes) > _MANY_INDICES else few
    if not is_long:
        return max(first * 3 // 8 + 1, few // 2)
    return max(first + min(first - 1, max(sum(rest), first // 2 + 1)), few, 2 * loop.lookahead + 1)


def _extent(axis: Axis, length: int, is_long: bool) -> int:
    """That of an index, for an axis over it to have so many coordinates."""
    if isinstance(axis, Quotient):
        if axis.divisor > _LARGEST_BLOCK:
            return 1
        blocks = max(min(length, _BLOCKED // axis.divisor), 2)
        whole = (blocks - (1 if is_long else 2)) * axis.divisor + min(axis.divisor // 2 + 1, 3)
        return _extent(axis.whole, max(whole, 1), is_long)
    if isinstance(axis, Remainder):
        return _extent(axis.whole, min(length, axis.divisor), is_long)
    return length


def _as_typed(nest: Nest, sizes: dict[Dimension, int]) -> dict[Dimension, int]:
    """The nearest sizes that operands of the nest's types can have."""
    grains, given, pinned = dict.fromkeys(sizes, 1), dict(nest.sizes), dict[Dimension, int]()
    types = nest.outline.types
    for access in nest.assignment.accesses:
        type = types[access.operand]
        format = type.format
        names = dict(zip(format.dimensions, access.indices))
        for axis, level in zip(format.axes, format.levels):
            is_whole = isinstance(axis, Remainder) and axis.whole not in type.overhanging
            if is_whole and (level.full or not format.is_flat):
                for index in map(names.__getitem__, axis.dimensions):
                    grains[index] = math.lcm(grains[index], _span(axis))
        if access == nest.assignment.output and sum(type.val.contiguous) > 1:
            units = [index for index in access.indices if given[index] == 1 or index in nest.tiled]
            pinned |= dict.fromkeys(units, 1)  # its elements would overlap otherwise
    rounded = {index: -(-size // grains[index]) * grains[index] for index, size in sizes.items()}
    return rounded | pinned


def _span(axis: Axis) -> int:
    return axis.divisor * _span(axis.whole) if isinstance(axis, Quotient | Remainder) else 1


def _ragged(
    random: np.random.Generator, longest: int, operand: Operand, k: int, parents: int, size: int
) -> tuple[Array, Array]:
    """Full, empty and single segments among random ones. The last is full, to meet every end."""
    shares = np.resize([1, 0, 0.3, 0.01, 0.6] if parents > 1 else [0.8], parents)[::-1]
    counts = np.ceil(shares * min(size, longest)).astype(np.int64)
    keys = random.random((parents, size))
    keys[-1:, -1:] = -1
    owners, offsets = np.nonzero(keys.argsort(axis=1).argsort(axis=1) < counts[:, None])
    return owners, offsets
