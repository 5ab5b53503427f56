"""What the compiler may ask of a level type.

A level maps a position of the level above it (its parent; 0 at the root) to a run of positions of
its own, each with a coordinate. Its methods compute with ordinary operators and subscripts, so the
same code generates a kernel from symbolic values and answers the planner from NumPy arrays.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from numbers import Integral
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol, TypeAlias

from ..axes import Axis
from ..dtypes import INDEX_WIDTHS, Array

Value: TypeAlias = Any  # an integer: a number, an array of them, or a kernel's expression

LEVEL_TYPES: dict[str, type["Level"]] = {}


class LevelView(SimpleNamespace):
    """One level of one tensor, with an attribute for each of its arrays.

    Its axis has `size` coordinates, starting at `origin`. A coded level also sees how many
    `parents` it has and, under diagonals and outside kernels, the `reach` of each: its two ends.
    """


class Builder(Protocol):
    """The code that a level may emit. Assigning to `view.pos[p]` emits a store."""

    def count(self, name: str, start: Value, stop: Value) -> Iterator[Value]:
        """A loop: write its body as the body of a Python `for`."""

    def when(self, condition: Value) -> AbstractContextManager[None]: ...

    def repeat_while(self, condition: Value) -> AbstractContextManager[None]: ...

    def variable(self, name: str, initial: Value) -> Value: ...

    def assign(self, variable: Value, value: Value) -> None: ...

    def let(self, name: str, value: Value) -> Value:
        """`value` as it is now."""

    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value: ...

    def bit(self, word: Value, number: Value) -> Value:
        """Whether a bit is set."""

    def lowest_bit(self, word: Value) -> Value: ...

    def total(self, value: Value) -> Value:
        """The sum of a vector's lanes. A scalar is a vector with one lane."""

    def running_sum(self, value: Value) -> Value:
        """In each lane, the sum of the lanes up to and including it."""

    def packed(self, first: Value, mask: Value) -> Value:
        """Consecutive numbers from `first`, in the lanes that are on."""


@dataclass(frozen=True, kw_only=True)
class Level:
    """A level type with its properties. Subclass with `name=` to use it in format text.

    The fields that a subclass adds are its arguments in text: numbers in order, and flags by name.
    """

    unique: bool = True
    ordered: bool = True
    pos_bits: int | None = None
    crd_bits: int | None = None

    name: ClassVar[str]
    arrays: ClassVar[tuple[str, ...]] = ()
    # Holds every coordinate of its axis in order, so it can `locate` and needs no assembly.
    full: ClassVar[bool] = False
    # False if each parent has exactly one child, at the parent's own position.
    branches: ClassVar[bool] = True
    # As a last level, takes its size from the value array rather than from the shape.
    elastic: ClassVar[bool] = False
    # Adds an axis to every array below it, in which positions start again from 0.
    restarts: ClassVar[bool] = False
    # Has the arrays for a run of its parents without being assembled anew: see `cut`.
    cuts: ClassVar[bool] = False
    # Is made by encoding a compressed level, and read through a cursor.
    coded: ClassVar[bool] = False
    # Has slots that hold zero only because its code needs them.
    fills: ClassVar[bool] = False
    # A vector from its cursor holds consecutive coordinates.
    consecutive: ClassVar[bool] = False
    # Its cursor takes the same steps under every parent, and accepts a vector of parents.
    lockstep: ClassVar[bool] = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.name = name
            LEVEL_TYPES[name] = cls

    def __post_init__(self) -> None:
        if self.full and not (self.unique and self.ordered):
            raise ValueError(f"a {self.name} level is always unique and ordered")
        for array, bits in self.widths.items():
            if array not in self.arrays:
                raise ValueError(f"a {self.name} level has no {array} array")
            if not isinstance(bits, Integral) or bits not in INDEX_WIDTHS:
                raise ValueError(f"an index width is 8, 16, 32 or 64 bits, not {bits!r}")

    def __str__(self) -> str:
        given = [
            (field.name, getattr(self, field.name)) for field in fields(self) if not field.kw_only
        ]
        properties = [
            name if value is True else str(value) for name, value in given if value is not False
        ]
        properties += ["nonunique"] * (not self.unique) + ["unordered"] * (not self.ordered)
        properties += [f"{array}={bits}" for array, bits in self.widths.items()]
        return f"{self.name}({', '.join(properties)})" if properties else self.name

    @property
    def widths(self) -> dict[str, int]:
        """The index widths that are spelled out."""
        spelled = {"pos": self.pos_bits, "crd": self.crd_bits}
        return {array: bits for array, bits in spelled.items() if bits is not None}

    @property
    def interleaves(self) -> tuple[int, int] | None:
        """How many parents one vector walks together, and the windows that they are drawn from."""
        return None

    # Iteration

    def first(self, view: LevelView, parent: Value) -> Value:
        """The first position under `parent`. Its last is just before that of `parent + 1`."""
        raise NotImplementedError

    def coordinate(self, view: LevelView, position: Value) -> Value:
        """The coordinate at a position of a level that is not full."""
        raise NotImplementedError

    def locate(self, view: LevelView, parent: Value, coordinate: Value) -> Value:
        """The position of a coordinate in a full level."""
        raise NotImplementedError

    # Assembly

    def lengths(self, parents: int, positions: int) -> Mapping[str, int]:
        """The length of each array. `pos` starts as zeros."""
        return {}

    def append(self, view: LevelView, position: Value, coordinate: Value) -> None:
        """Record the coordinate of a new position."""

    def close(self, view: LevelView, parent: Value, end: Value) -> None:
        """Record that `parent`'s positions so far stop before `end`."""

    def finish(self, builder: Builder, view: LevelView, parents: Value) -> None:
        """Account for the parents that were never closed."""

    def cut(self, view: LevelView, start: int, stop: int) -> Mapping[str, Array]:
        """If it `cuts`: its arrays for only the parents from `start` to `stop`."""
        return {}

    # Validation

    def check_place(self, axis: Axis, above: Axis | None, last: bool) -> None:
        """Raise ValueError if the level cannot stand here. `last` if no sparse level follows."""

    def count(self, view: LevelView, parents: int) -> int:
        """The number of positions. Raise ValueError unless `first` is safe and never decreases."""
        return int(self.first(view, parents))
