"""Storage that follows the arrays it came from."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ust.formats.dtypes import Array
from ust.formats.format import TensorFormat
from ust.formats.storage import Storage, level_bounds
from ust.formats.validation import validated
from ust.planner import memory
from ust.planner.problem import NO_HINTS, Hints

from .library import Library
from .pattern import Order, Pattern


def _nothing() -> None:
    pass


def always() -> bool:
    return True


def _itself(tensor: Any) -> Any:
    return tensor


def _cannot_renew() -> View:
    raise AssertionError("a view that never changes is never renewed")


class Origin(NamedTuple):
    """The torch tensor that a view's values come from, which gradients go back to."""

    tensor: Any
    select: Callable[[Any], Any] = _itself  # the values in the shape of `val`, differentiably

    def values(self) -> Any:
        return self.select(self.tensor)


@dataclass(eq=False)
class View:
    """`storage` is right while `unchanged()`. After that, `renew()` wraps the source again."""

    storage: Storage
    library: Library
    unchanged: Callable[[], bool]
    renew: Callable[[], View]
    shared: bool = True  # False if the source's arrays had to be copied
    pin: Callable[[], None] = _nothing  # called before the arrays are handed to someone else
    owned: bool = False  # ust made the pattern, so what is derived from it may be kept
    sealed: bool = False  # others count on the pattern, so an export gets a copy to sort or compact
    hints: Hints = NO_HINTS
    programs: dict[Any, Any] = field(default_factory=dict)  # products bound to these arrays
    origin: Origin | None = None
    shown: Callable[[], View | None] | None = None  # whose index arrays users see, if not its own
    _pattern: Pattern | None = None
    _base: tuple[View, Order] | None = None  # what this view is a transpose of

    def __post_init__(self) -> None:
        if type(self.storage.val) is not np.ndarray:
            with self.library.working():
                self.storage.longest_segment  # noqa: B018 (now, so that no product has to wait)

    @classmethod
    def of(cls, storage: Storage, library: Library, owned: bool = False) -> View:
        """A view of plain arrays. On the host, SciPy may share them and compact them in place."""
        ends = []
        if type(storage.val) is np.ndarray and not storage.format.is_coded:
            for level in storage.indices:
                if (pos := level.get("pos")) is not None and pos.size:
                    ends.append((pos, pos.item(-1)))

        def unchanged() -> bool:
            for pos, end in ends:  # noqa: SIM110 (a generator would triple the cost)
                if pos.item(-1) != end:
                    return False
            return True

        def renew() -> View:
            return cls.of(
                validated(storage.format, storage.shape, storage.indices, storage.val), library
            )

        return cls(storage, library, unchanged, renew, owned=owned)

    @cached_property
    def kind(self) -> tuple[Any, ...]:
        """What plans go by: format, shape, type, about how many entries, and whether every level
        has the size that the shape gives it."""
        storage = self.storage
        format, shape, val = storage.format, storage.shape, storage.val
        regular = not format.levels[-1].elastic or (*storage.bounds,) == level_bounds(format, shape)
        return format, shape, val.dtype, 0.75 * (1 << val.size.bit_length()), regular

    def derive(self, compute: Callable[[Storage], Storage]) -> View:
        """A view of new arrays computed from these, on their library's threads or stream."""
        with self.library.working():
            return View.of(compute(self.storage), self.library, owned=True)

    @property
    def pattern(self) -> Pattern:
        """The index arrays if they are sealed, and else a private copy, made once."""
        if (known := self.known_pattern()) is not None:
            return known
        if self._base is not None:
            return self._base[0].pattern.transposed(self._base[1])
        with self.library.working():
            self._pattern = Pattern.of(self.storage, copy=not self.sealed)
        return self._pattern

    def known_pattern(self) -> Pattern | None:
        """`pattern`, unless it would have to be made."""
        if self._base is not None:
            known = self._base[0].known_pattern()
            return known and known.transposed(self._base[1])
        known, format = self._pattern, self.storage.format
        if known is None or self.sealed or format.sorted_levels == len(format.levels):
            return known
        with self.library.working():  # sorting in place leaves no other trace
            return known if known.matches(self.storage) else None

    def shares_pattern(self, other: View) -> bool:
        """Whether the two are known to have the same slots. It copies nothing."""
        if self is other:
            return True
        if (known := self.known_pattern()) is not None and known is other.known_pattern():
            return True
        ours, theirs = self.storage, other.storage
        if (ours.shape, ours.val.shape, ours.format) != (
            theirs.shape,
            theirs.val.shape,
            theirs.format,
        ):
            return False
        return ours.device == theirs.device and _places(ours) == _places(theirs)

    def with_values(self, val: Array, library: Library | None = None) -> View:
        """A sealed view of this pattern. `val` is taken on trust: its shape, device and life."""
        pattern = self.pattern
        return View(
            pattern.holding(val),
            library or self.library,
            always,
            _cannot_renew,
            owned=True,
            sealed=True,
            hints=self.hints,
            _pattern=pattern,
        )

    def bare(self) -> View:
        """A view of the pattern alone, which keeps neither values nor a source alive."""
        return self.with_values(self.pattern.storage.val)

    def transposed(self, order: Sequence[int]) -> View:
        renew, storage = self.renew, self.storage.transposed(order)
        return replace(
            self,
            storage=storage,
            renew=lambda: renew().transposed(order),
            hints=NO_HINTS,
            programs={},
            _base=(self, tuple(order)),
        )


def _places(storage: Storage) -> list[Hashable]:
    indices = storage.arrays[:-1]
    return [(memory.address(each), each.dtype, each.shape, each.strides) for each in indices]


def never() -> bool:
    """`unchanged` for a copy: the source's values may change at any time, unseen."""
    return False


def shares_all(ours: Sequence[Array], theirs: Sequence[Array]) -> bool:
    """Whether each of `theirs` lies in one of `ours`."""
    return all(
        not each.size or any(np.may_share_memory(each, own) for own in ours) for each in theirs
    )


def in_layout(storage: Storage, format: TensorFormat) -> Storage | None:
    """The same arrays read as `format`, if only properties and the order of a block differ."""
    ours = storage.format
    tail = ours.tail
    if ours.canonical.levels != format.canonical.levels or ours.axes[:tail] != format.axes[:tail]:
        return None
    if set(ours.axes[tail:]) != set(format.axes[tail:]):
        return None
    leading = storage.val.ndim - len(ours.axes[tail:])
    order = [
        *range(leading),
        *(leading + ours.axes[tail:].index(axis) for axis in format.axes[tail:]),
    ]
    return Storage(
        format.with_levels(ours.levels),
        storage.shape,
        storage.indices,
        storage.val.transpose(order),
    )
