"""Made-up operands of a nest's exact types, in any format."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ust.formats.axes import Axis, Dimension, Remainder
from ust.formats.dtypes import Array, DType
from ust.formats.levels import LevelView
from ust.formats.storage import ArrayType, Storage, StorageType, intervals, level_bounds, val_shape
from ust.planner import memory
from ust.planner.conversions import coding
from ust.planner.formulas import outputs

from .nests import Nest, Operand, typed

# For a level, its number of parents and its size: the parent and the offset of each child, sorted.
Pattern: TypeAlias = Callable[[Operand, int, int, int], tuple[Array, Array]]
_THINNINGS = (math.inf, 8, 4, 2, 1)  # the most children of a parent, until a coded level fits


def sample(
    nests: Sequence[Nest],
    sizes: Mapping[Dimension, int],
    pattern: Pattern,
    random: np.random.Generator,
    given: Mapping[str, Storage],
) -> dict[str, Storage]:
    """Those that are not `given` have zeros for values."""
    storages = dict(given)
    described = {operand.name: (operand, nest) for nest in nests for operand in nest.operands}
    missing = (each for name, each in described.items() if name not in given)
    for operand, nest in sorted(missing, key=lambda each: bool(each[0].leader)):
        type, shape = operand.type, nest.shape(operand.name, sizes)
        if operand.leader:
            storage = outputs.in_slots(storages[operand.leader], type.format, shape, type.val.dtype)
        else:
            storage = _fitting(operand, shape, pattern, random)
        val = laid_out(storage.val.shape, type.val)
        storages[operand.name] = typed(replace(storage, val=val, inside=not type.overhanging), type)
    return storages


def laid_out(shape: tuple[int, ...], type: ArrayType) -> Array:
    """Zeros with unit strides along just those axes that the type says."""
    memory.check_dense(shape, type.dtype)
    strides = [1] * len(shape)
    stride = sum(n - 1 for n, unit in zip(shape, type.contiguous) if unit and n) + 1
    for axis in reversed(range(len(shape))):
        if not type.contiguous[axis]:
            strides[axis] = stride = max(stride, 2)
            stride *= max(shape[axis], 1)
    count = 1 + sum((n - 1) * step for n, step in zip(shape, strides)) if all(shape) else 0
    flat = memory.aligned((count,), type.dtype, None, count * type.dtype.itemsize)
    flat[:] = 0
    return np.lib.stride_tricks.as_strided(flat, shape, [n * flat.itemsize for n in strides])


def random_values(shape: tuple[int, ...], dtype: DType, random: np.random.Generator) -> Array:
    """Positive, so that roots and logarithms are finite; and small, so that little saturates."""
    if dtype.kind in "biu":
        return random.integers(0 if dtype.kind == "b" else 1, 2 if dtype.kind == "b" else 8, shape)
    values = random.uniform(0.05, 0.55, shape)
    return values + 1j * random.uniform(-0.3, 0.3, shape) if dtype.kind == "c" else values


def _fitting(
    operand: Operand, shape: tuple[int, ...], pattern: Pattern, random: np.random.Generator
) -> Storage:
    def fitted(most: float) -> Storage:
        storage = _Assembler(operand, shape, random).assemble(pattern, most)
        return _retyped(coding.encoded(storage, operand.type.format), operand.type)

    for most in _THINNINGS[:-1]:
        with suppress(ValueError):
            return fitted(most)
    return fitted(_THINNINGS[-1])


def _retyped(storage: Storage, type: StorageType) -> Storage:
    """Every batch gets the same pattern."""
    batches, indices = storage.val.shape[: type.format.head], list[dict[str, Array]]()
    for level, arrays, types in zip(type.format.levels, storage.indices, type.indices):
        indices.append({})
        for name, wanted in zip(level.arrays, types):
            indices[-1][name] = laid_out((*batches, len(arrays[name])), wanted)
            indices[-1][name][...] = arrays[name]
    return replace(storage, indices=tuple(indices))


class _Assembler:
    """Levels from the root down, with duplicates and disorder wherever the format allows them."""

    def __init__(
        self, operand: Operand, shape: tuple[int, ...], random: np.random.Generator
    ) -> None:
        format = operand.type.format
        self.format = format.plain.without_widths if format.is_coded else format
        self.operand, self.shape, self.random = operand, shape, random
        self.bounds = level_bounds(format, shape)
        self.known: dict[Axis, Array] = {}  # the coordinates of each position so far
        self.parents = np.zeros(1, np.int64)  # of each position, above the current run of levels

    def assemble(self, pattern: Pattern, most: float) -> Storage:
        format = self.format
        indices: list[dict[str, Array]] = [{} for _ in format.levels]
        for k in range(format.head, format.tail):
            if k == (run := format.run(k)).start:
                count = len(self.parents)
                self.parents = np.arange(count)
            self._descend(k, pattern, most)
            if k == run[-1] and not format.levels[k].full:
                self._disturb(run)
                indices[run.start : run.stop] = (self._arrays(n, count, run) for n in run)
        slots = val_shape(format, self.shape, len(self.parents))
        memory.check_dense(slots, dtype := self.operand.type.val.dtype)
        return Storage(format, self.shape, tuple(indices), np.zeros(slots, dtype))

    def _keep(self, chosen: Array) -> None:
        self.parents = self.parents[chosen]
        self.known = {axis: values[chosen] for axis, values in self.known.items()}

    def _descend(self, k: int, pattern: Pattern, most: float) -> None:
        format, count, (origin, size) = self.format, len(self.parents), self.bounds[k]
        level, own = format.levels[k], self.operand.type.format.levels[k]
        is_single = not level.branches and not (k and format.groups(k - 1))
        if level.full:
            memory.check_dense((count, size), self.parents.dtype)
            owners, offsets = np.divmod(np.arange(count * size), max(size, 1))
        elif is_single:
            owners, offsets = np.arange(count), self.random.integers(0, max(size, 1), count)
        else:
            if isinstance(axis := format.axes[k], Remainder) and not axis.whole.signed:
                size = min(size, intervals(format, self.shape).get(axis.whole, (0, size))[1])
            owners, offsets = pattern(self.operand, k, count, size)
            ranks = np.arange(len(owners)) - owners.searchsorted(owners)
            kept = (ranks < most) | (not own.coded)
            owners, offsets = owners[kept], offsets[kept]
        self._keep(owners)
        self.known[format.axes[k]] = coordinates = offsets + origin
        if is_single:
            coordinates[~self._inside(k)] = origin
        elif not level.full:
            self._keep(self._inside(k))

    def _inside(self, k: int) -> Array:
        """Whether each position lies in the tensor so far, and its index array can hold it."""
        format, level = self.format, self.operand.type.format.levels[k]
        inside = np.ones(len(self.parents), bool)
        for axis, (low, high) in intervals(format, self.shape).items():
            if (form := format.inverse.forms[axis]).keys() <= self.known.keys():
                values = sum(self.known[each] * factor for each, factor in form.items())
                inside &= (low <= values) & (values < high)
        if not level.coded:
            limits = np.iinfo(self.operand.type.indices[k][-1].dtype)
            own = self.known[format.axes[k]]
            inside &= (limits.min <= own) & (own <= limits.max)
        return inside

    def _disturb(self, run: range) -> None:
        format = self.format
        if self.operand.type.format.is_coded or not format.levels[run.start].branches:
            return
        if not all(format.levels[k].unique or format.groups(k) for k in run):
            count = len(self.parents)
            self._keep(np.arange(count).repeat(self.random.integers(1, 3, count)))
        if disordered := [k for k in run if not format.levels[k].ordered]:
            keys = [self.known[axis] for axis in format.axes[run.start : disordered[0]]]
            shuffled = self.random.random(len(self.parents))
            self._keep(np.lexsort([shuffled, *keys[::-1], self.parents]))

    def _arrays(self, k: int, parents: int, run: range) -> dict[str, Array]:
        level, count, (origin, size) = self.format.levels[k], len(self.parents), self.bounds[k]
        lengths = level.lengths(parents if k == run.start else count, count)
        arrays = {name: np.zeros(length, np.int64) for name, length in lengths.items()}
        view = LevelView(origin=origin, size=size, **arrays)
        level.append(view, np.arange(count), self.known[self.format.axes[k]])
        if k == run.start:
            everyone = np.arange(parents)
            level.close(view, everyone, self.parents.searchsorted(everyone, "right"))
        return arrays
