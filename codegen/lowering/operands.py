"""A tensor inside a kernel, and the arguments that stand for it.

Kernels name their parameters, and the functions here supply a value for each name.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from ust.formats.axes import Axis, Digit, Dimension, Remainder, Skew
from ust.formats.dtypes import INT64, Array
from ust.formats.levels import LevelView
from ust.formats.storage import ArrayType, Storage, StorageType

from ..expression import Access
from ..kernel.algebra import cast, constant, load
from ..kernel.builder import KernelBuilder, parameter
from ..kernel.nodes import ONE, TRUE, ZERO, Buffer, Expr

Coordinates: TypeAlias = Mapping[Axis, Expr]


@lru_cache(maxsize=4096)
def identifier(axis: Axis) -> str:
    """Prefix notation, so that two axes never share a name."""
    if isinstance(axis, Digit):
        return f"{type(axis).__name__.lower()}{axis.divisor}_{identifier(axis.whole)}"
    if isinstance(axis, Skew):
        return f"{type(axis).__name__.lower()}_{identifier(axis.left)}_{identifier(axis.right)}"
    return str(axis)


@lru_cache(maxsize=4096)
def window_names(axis: Axis) -> tuple[str, str]:
    """The parameters that bound an axis's coordinates in one task."""
    return f"{identifier(axis)}_start", f"{identifier(axis)}_stop"


def slice_names(operand: str, k: int) -> tuple[str, str]:
    """The parameters that bound the positions of a sliced level in one task."""
    return f"{operand}_slice_start{k}", f"{operand}_slice_stop{k}"


def stride_name(buffer: str, axis: int) -> str:
    return f"{buffer}_stride{axis}"


def bound_arguments(name: str, bounds: Sequence[tuple[int, int]]) -> dict[str, int]:
    """The scalars that give the origin and size of each of a tensor's levels."""
    return dict(zip(_bound_names(name, len(bounds)), chain.from_iterable(bounds)))


@lru_cache(maxsize=1024)
def _bound_names(name: str, levels: int) -> list[str]:
    return [f"{name}_{bound}{k}" for k in range(levels) for bound in ("origin", "size")]


def storage_arguments(name: str, storage: Storage) -> tuple[dict[str, Array], dict[str, int]]:
    """The buffers and the scalars that describe a tensor."""
    arrays, scalars = {f"{name}_val": storage.val}, bound_arguments(name, storage.bounds)
    for k, level in enumerate(storage.indices):
        for kind, array in level.items():
            arrays[f"{name}_{kind}{k}"] = array
        if storage.format.levels[k].coded:
            scalars[f"{name}_parents{k}"] = storage.positions(k - 1)
    for buffer, array in arrays.items():
        if array.strides != (array.itemsize,):  # which is never a parameter
            for axis, stride in enumerate(array.strides):
                scalars[stride_name(buffer, axis)] = stride // array.itemsize
    return arrays, scalars


@dataclass(frozen=True)
class IndexArray:
    """What a level sees as `view.pos` or `view.crd`: subscripts emit loads and stores."""

    builder: KernelBuilder
    name: str
    buffer: Buffer
    offset: Expr
    stride: Expr
    mask: Expr

    def __getitem__(self, index: Any) -> Expr:
        loaded = load(self.buffer, self.offset + self.stride * index, self.mask)
        return self.builder.let(self.name, cast(loaded, INT64))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.builder.store(self.buffer, self.offset + self.stride * index, value, self.mask)

    def prefetch(self, index: Expr) -> None:
        self.builder.prefetch(self.buffer, self.offset + self.stride * index)


class Typing(NamedTuple):
    """What a kernel is specialised to."""

    types: tuple[tuple[str, StorageType], ...]
    # Operands whose sparse levels are another's, or its first ones, each with that leader.
    followers: tuple[tuple[str, str], ...] = ()


def operands_of(
    builder: KernelBuilder, accesses: Iterable[Access], typing: Typing, output: Access | None = None
) -> dict[Access, Operand]:
    types, leaders = dict(typing.types), dict(typing.followers)
    return {
        each: Operand(builder, each, types[each.operand], each == output, leaders.get(each.operand))
        for each in accesses
    }


class Operand:
    """One access to one tensor. Its axes are over the assignment's indices."""

    def __init__(
        self,
        builder: KernelBuilder,
        access: Access,
        type: StorageType,
        writable: bool = False,
        leader: str | None = None,
    ) -> None:
        self.pattern = leader or access.operand  # whose positions its values are at
        self.shift: Expr = ZERO  # added to each index of a value
        self.builder, self.name, self.type, self.writable = builder, access.operand, type, writable
        self.format, self.indices = type.format, access.indices
        self.axes = type.format.axes_over(access.indices)
        self.overhanging = {axis.at(self._renaming) for axis in type.overhanging}
        self.val = Buffer(f"{self.name}_val", type.val.dtype, writable, access.immediate)

    @classmethod
    def whole(
        cls, builder: KernelBuilder, name: str, type: StorageType, writable: bool = False
    ) -> Operand:
        """Subscripted by its own format's dimensions."""
        return cls(builder, Access(name, type.format.dimensions), type, writable)

    @property
    def leads(self) -> bool:
        """Whether loops have to walk or search its levels."""
        return self.pattern == self.name and not self.format.is_strided

    @property
    def _renaming(self) -> dict[Dimension, Dimension]:
        return dict(zip(self.format.dimensions, self.indices))

    def bounds(self, k: int) -> tuple[Expr, Expr]:
        """The origin and size of level `k`."""
        axis = self.axes[k]
        origin = parameter(f"{self.name}_origin{k}") if axis.signed else ZERO
        if isinstance(axis, Remainder) and not self.format.stretches(k):
            return origin, constant(axis.divisor)
        return origin, parameter(f"{self.name}_size{k}")

    def volume(self, levels: range) -> Expr:
        return math.prod((self.bounds(k)[1] for k in levels), start=ONE)

    @property
    def block(self) -> Expr:
        """How many values each position of the last sparse level has."""
        return self.volume(range(self.format.tail, len(self.axes)))

    def view(self, k: int, coordinates: Coordinates, mask: Expr = TRUE) -> LevelView:
        arrays = {}
        for kind, type in zip(self.format.levels[k].arrays, self.type.indices[k]):
            buffer = Buffer(f"{self.name}_{kind}{k}", type.dtype, self.writable)
            *strides, stride = _strides(buffer, type)
            offset = _dot(self._offsets(range(self.format.head), coordinates), strides)
            arrays[kind] = IndexArray(self.builder, kind, buffer, offset, stride, mask)
        origin, size = self.bounds(k)
        return LevelView(
            origin=origin, size=size, parents=parameter(f"{self.name}_parents{k}"), **arrays
        )

    def descend(self, position: Expr, levels: range, coordinates: Coordinates) -> Expr:
        """The first position in the last of some levels, under one in the level above them."""
        for k in levels:
            position = self.format.levels[k].first(self.view(k, coordinates), position)
        return position

    def value_index(self, position: Expr, coordinates: Coordinates) -> Expr:
        """Where in `val` an entry is, given its position in the last sparse level."""
        format = self.format
        subscripts = [
            *self._offsets(range(format.head), coordinates),
            *[position] * format.is_sparse,
            *self._offsets(range(format.tail, len(self.axes)), coordinates),
        ]
        index = _dot(subscripts, self._val_strides)
        return index if self.shift is ZERO else index + self.shift

    def _offsets(self, levels: range, coordinates: Coordinates) -> list[Expr]:
        pairs = [(self.axes[k].at(coordinates), self._origins[k]) for k in levels]
        return [at if origin is ZERO else at - origin for at, origin in pairs]

    @cached_property
    def _origins(self) -> list[Expr]:
        return [self.bounds(k)[0] for k in range(len(self.axes))]

    @cached_property
    def _val_strides(self) -> list[Expr]:
        return _strides(self.val, self.type.val)


def _strides(buffer: Buffer, type: ArrayType) -> list[Expr]:
    return [
        ONE if contiguous else parameter(stride_name(buffer.name, axis))
        for axis, contiguous in enumerate(type.contiguous)
    ]


def _dot(subscripts: list[Expr], strides: list[Expr]) -> Expr:
    terms = [at if stride is ONE else at * stride for at, stride in zip(subscripts, strides)]
    return sum(terms[1:], terms[0]) if terms else ZERO
