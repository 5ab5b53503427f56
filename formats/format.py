"""A tensor format: an invertible map from dimensions to a chain of levels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from . import named
from .axes import Axis, Dimension, standard_dimensions
from .inverse import NotInvertible, invert
from .levels import LEVEL_TYPES, Compressed, Dense, Level
from .nvmath_formats import as_text
from .parser import FormatError, parse, terms

MAX_LEVELS, MAX_PARTS = 32, 8
LevelSpec: TypeAlias = Level | type[Level]


class TensorFormat:
    """How a tensor is stored. Formats compare by structure, and print as text that parses back.

        TensorFormat("(i, j) -> (i: dense, j: compressed)")
        TensorFormat("csr")
        TensorFormat([i, j], {i: Dense(), j: Compressed()})

    `dimensions` and `axes` use the standard names i, j, k...; the given ones are for printing.
    """

    def __new__(cls, dimensions: Any = (), levels: Any = ()) -> TensorFormat:
        is_sum = isinstance(dimensions, str) and len(terms(dimensions)) > 1
        return super().__new__(FormatSum if is_sum else cls)

    def __init__(
        self,
        dimensions: str | Sequence[Dimension],
        levels: Mapping[Axis, LevelSpec] | Iterable[tuple[Axis, LevelSpec]] = (),
    ) -> None:
        dimensions = as_text(dimensions)
        if isinstance(dimensions, str):
            self._read(dimensions if "->" in dimensions else named.expand(dimensions))
            return
        pairs = levels.items() if isinstance(levels, Mapping) else levels
        chain = [(axis, level() if isinstance(level, type) else level) for axis, level in pairs]
        for axis, level in chain:
            if not isinstance(axis, Axis) or not isinstance(level, Level):
                raise TypeError(
                    f"expected an axis and a level such as Dense(), not {axis!r}: {level!r}"
                )
        # Going through text puts both spellings under one set of checks and messages.
        self._read(_text(dimensions, chain), [level for _, level in chain])

    def _read(self, text: str, levels: Sequence[Level] | None = None) -> None:
        parsed = parse(text)
        if len(parsed.levels) > MAX_LEVELS:
            raise FormatError(f"a format has at most {MAX_LEVELS} levels, not {len(parsed.levels)}")
        self.names = tuple(parsed.dimensions)
        self.levels = tuple(levels or parsed.levels)
        try:
            invert(self.names, parsed.axes)
        except NotInvertible as error:
            at = error.culprit
            place = parsed.places[at] if isinstance(at, int) else parsed.dimensions[at]
            raise place.error(f"the format is not invertible: {error}") from None
        self.dimensions = standard_dimensions(len(self.names))
        renaming = dict(zip(self.names, self.dimensions))
        self.axes: tuple[Axis, ...] = tuple(axis.at(renaming) for axis in parsed.axes)
        for k, place in enumerate(parsed.places):
            try:
                self._check_place(k)
            except ValueError as error:
                raise place.error(str(error)) from None
        self.inverse = invert(self.dimensions, self.axes)
        self._hash = hash((self.axes, self.levels))

    def _check_place(self, k: int) -> None:
        level, last = self.levels[k], k == self.tail - 1
        if level.restarts and k >= self.head:
            raise ValueError(f"{level.name} levels must come first")
        if not level.coded:
            return
        if self.head:
            raise ValueError(f"{level.name} cannot stand under a batch level; use a dense one")
        if not last and ("pos" not in self.levels[k + 1].arrays or self.levels[k + 1].interleaves):
            raise ValueError(
                f"{level.name} is followed by dense levels only, or by one such as compressed"
            )
        under_stored = k and not self.levels[k - 1].full and not self.levels[k - 1].coded
        level.check_place(
            self.axes[k],
            self.axes[k - 1] if under_stored else None,
            last and (k == len(self.levels) - 1 or not level.full),
        )

    def __eq__(self, other: object) -> bool:
        if type(other) is type(self):
            return self is other or (self.axes, self.levels) == (other.axes, other.levels)
        return isinstance(other, str) and self._is_meant_by(other)

    def _is_meant_by(self, text: str) -> bool:
        """As a dtype equals its name, so that SciPy's `A.format == "csr"` holds."""
        try:
            return self == as_format(text, self.ndim)
        except FormatError:
            return False

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        return _text(self.names, self._named_chain(self.levels))

    def __add__(self, other: TensorFormat) -> TensorFormat:
        if not isinstance(other, TensorFormat):
            return NotImplemented
        return FormatSum([*self.parts, *other.parts])

    def __repr__(self) -> str:
        return f"TensorFormat({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorFormat, (str(self),)

    def _named_chain(self, levels: Sequence[Level]) -> list[tuple[Axis, Level]]:
        return list(zip(self.axes_over(self.names), levels))

    @property
    def parts(self) -> tuple[TensorFormat, ...]:
        """The terms of a sum of formats, or else the format alone."""
        return (self,)

    @property
    def ndim(self) -> int:
        return len(self.dimensions)

    @cached_property
    def head(self) -> int:
        """How many leading levels are axes of all the arrays below them."""
        return next(
            (k for k, level in enumerate(self.levels) if not level.restarts), len(self.levels)
        )

    @cached_property
    def tail(self) -> int:
        """Where the trailing full levels start. They are axes of the value array."""
        return max(
            (k + 1 for k, level in enumerate(self.levels) if level.arrays), default=self.head
        )

    @cached_property
    def is_sparse(self) -> bool:
        return any(level.arrays for level in self.levels)

    @cached_property
    def is_strided(self) -> bool:
        """Whether the value array is the tensor itself, up to the order of its axes."""
        return len(self.levels) == self.ndim and all(
            not level.arrays and not level.elastic and axis in self.dimensions
            for axis, level in zip(self.axes, self.levels)
        )

    @cached_property
    def has_fill(self) -> bool:
        """Whether some slots exist only because the layout needs them."""
        last = len(self.levels) - 1
        if last < 0 or self.levels[last].fills:
            return True
        return self.levels[last].full or not self.levels[self.run(last).start].branches

    @cached_property
    def is_flat(self) -> bool:
        """Whether each entry takes one new position, under a parent that arithmetic finds."""
        if self.has_fill or self.is_coded:
            return False
        run = self.run(len(self.levels) - 1)
        return all(level.full for level in self.levels[: run.start]) and (
            len(run) == 1 or self.groups(run.start)
        )

    def axes_over(self, indices: Sequence[Dimension]) -> tuple[Axis, ...]:
        """The levels' axes when the tensor is subscripted by `indices`."""
        renaming = dict(zip(self.dimensions, indices))
        return tuple(axis.at(renaming) for axis in self.axes)

    def stretches(self, k: int) -> bool:
        """Whether level `k` takes its size from the value array."""
        return self.levels[k].elastic and k == len(self.levels) - 1

    def run(self, k: int) -> range:
        """The levels that gain positions together with level `k`, as all of COO's do."""
        start = k
        while start and not self.levels[start].branches and not self.levels[start - 1].full:
            start -= 1
        stop, limit = k + 1, k + 1 if self.levels[k].full else len(self.levels)
        while stop < limit and not self.levels[stop].branches:
            stop += 1
        return range(start, stop)

    def groups(self, k: int) -> bool:
        """Whether level `k` repeats a coordinate for each of several distinct entries below it."""
        run = self.run(k)
        top = self.levels[run.start]
        return k + 1 in run and not top.unique and top.branches

    @cached_property
    def sorted_levels(self) -> int:
        """How many leading levels' coordinates never decrease, taken together, in storage order."""
        for k, level in enumerate(self.levels):
            if not level.ordered:
                return k
            if not level.unique and not self.groups(k):
                return k + 1
        return len(self.levels)

    @cached_property
    def is_unique(self) -> bool:
        """Whether no two slots have the same coordinates."""
        return all(level.unique or self.groups(k) for k, level in enumerate(self.levels))

    @cached_property
    def without_widths(self) -> TensorFormat:
        return self.with_levels(
            [replace(level, pos_bits=None, crd_bits=None) for level in self.levels]
        )

    @cached_property
    def sorted(self) -> TensorFormat:
        """This layout, in order and without duplicates."""
        repeat = [self.groups(k) and level.branches for k, level in enumerate(self.levels)]
        levels = zip(self.levels, repeat)
        return self.with_levels(
            [replace(each, ordered=True, unique=not run) for each, run in levels]
        )

    @cached_property
    def canonical(self) -> TensorFormat:
        """This layout sorted, with whatever index widths it needs."""
        return self.without_widths.sorted

    @cached_property
    def is_coded(self) -> bool:
        return any(level.coded for level in self.levels)

    @property
    def divides(self) -> bool:
        """Whether tasks can start anywhere in the root. A cursor has to start at the beginning."""
        return not any(level.coded for level in self.levels[:1])

    @cached_property
    def plain(self) -> TensorFormat:
        """The layout that assembly can write: no batches, and compressed levels for coded ones."""
        return self.unbatched.with_levels(
            [Compressed() if level.coded else level for level in self.unbatched.levels]
        )

    @cached_property
    def unbatched(self) -> TensorFormat:
        """The same layout with one set of arrays for all batches."""
        return self.with_levels([Dense()] * self.head + list(self.levels[self.head :]))

    def with_levels(self, levels: Sequence[Level]) -> TensorFormat:
        if tuple(levels) == self.levels:
            return self
        return build(self.names, tuple(self._named_chain(levels)))

    def transposed(self, order: Sequence[int]) -> TensorFormat:
        """The same storage, read as a tensor whose dimension `d` is this one's `order[d]`."""
        axes = self.axes_over([self.dimensions[order.index(old)] for old in range(self.ndim)])
        return build(self.dimensions, tuple(zip(axes, self.levels)))


class FormatSum(TensorFormat):
    """Formats that share a tensor's entries, as in `dia + csr`. It has no levels of its own.

    Each part takes the blocks or diagonals that it would half fill, and the last takes the rest.
    """

    is_sparse, is_strided = True, False

    def __init__(self, parts: str | Sequence[TensorFormat]) -> None:
        self._parts = tuple(map(TensorFormat, terms(parts)) if isinstance(parts, str) else parts)
        self.dimensions = self._parts[0].dimensions
        if len(self._parts) > MAX_PARTS:
            raise FormatError(f"a sum has at most {MAX_PARTS} formats, not {len(self._parts)}")
        if any(part.ndim != self.ndim or not part.is_sparse for part in self._parts):
            raise FormatError(f"the parts of a sum must be sparse, with equal dimensions: {self}")

    @property
    def parts(self) -> tuple[TensorFormat, ...]:
        return self._parts

    @cached_property
    def sorted(self) -> TensorFormat:
        return FormatSum([part.sorted for part in self._parts])

    @cached_property
    def canonical(self) -> TensorFormat:
        return FormatSum([part.canonical for part in self._parts])

    def __eq__(self, other: object) -> bool:
        if isinstance(other, FormatSum):
            return self._parts == other._parts
        return isinstance(other, str) and self._is_meant_by(other)

    def __hash__(self) -> int:
        return hash(self._parts)

    def __str__(self) -> str:
        return " + ".join(map(str, self._parts))


def as_format(spec: TensorFormat | str, ndim: int) -> TensorFormat:
    """The format that an object, a text or a name means for a tensor of `ndim` dimensions."""
    spec = as_text(spec)
    if isinstance(spec, str):
        spec = _from_text(spec, ndim, frozenset(LEVEL_TYPES.items()))
    if not isinstance(spec, TensorFormat):
        raise TypeError(f"a format is a TensorFormat, its text or its name, not {spec!r}")
    if spec.ndim != ndim:
        raise FormatError(f"the tensor has {ndim} dimensions, but {spec} has {spec.ndim}")
    return spec


@lru_cache(maxsize=1024)
def _from_text(text: str, ndim: int, level_types: object) -> TensorFormat:
    """A name that is registered again means its new class from then on."""
    first, *rest = (
        TensorFormat(each if "->" in each else named.expand(each, ndim)) for each in terms(text)
    )
    return FormatSum([first, *rest]) if rest else first


build = lru_cache(maxsize=1024)(TensorFormat)


def _text(dimensions: Sequence[Dimension], chain: Sequence[tuple[Axis, Level]]) -> str:
    levels = ", ".join(f"{axis}: {level}" for axis, level in chain)
    return f"({', '.join(map(str, dimensions))}) -> ({levels})"
