"""From level coordinates back to dimensions.

Every axis that a format's levels determine is a linear form in their coordinates: a blocked `i` is
`4 * (i / 4) + i % 4`, and a diagonal's `i` is `j - (j - i)`. Loop bounds for ragged blocks, for
diagonals and for a thread's share all come from bounding such a form.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from .axes import MAX_EXTENT, Axis, Difference, Dimension, Remainder, Skew, as_quotient

Form: TypeAlias = Mapping[Axis, int]  # the coefficient of each level's coordinate


class NotInvertible(ValueError):
    """`culprit` is the position of a redundant level, or a dimension that cannot be recovered."""

    def __init__(self, message: str, culprit: int | Dimension) -> None:
        super().__init__(message)
        self.culprit = culprit


@dataclass(frozen=True)
class Inverse:
    forms: Mapping[Axis, Form]
    # The axes that are not levels, each with the block size it was joined from, if it was.
    derived: Mapping[Axis, int | None]

    def overhanging(self, extents: Mapping[Dimension, int]) -> frozenset[Axis]:
        """The derived axes that can leave their interval while every level stays in its own."""
        return frozenset(
            axis
            for axis, block in self.derived.items()
            if block is None or any(end % block for end in axis.interval(extents))
        )


@lru_cache(maxsize=1024)
def invert(dimensions: tuple[Dimension, ...], axes: tuple[Axis, ...]) -> Inverse:
    forms: dict[Axis, Form] = {}
    derived: dict[Axis, int | None] = {}
    for position, axis in enumerate(axes):
        if determined(axis, forms):
            raise NotInvertible(f"`{axis}` is already determined by the levels before it", position)
        forms[axis] = {axis: 1}
        derived |= _extend(forms)
        if any(abs(factor) > MAX_EXTENT for form in forms.values() for factor in form.values()):
            raise NotInvertible("blocks within blocks span more than 2**56", position)
    for dimension in dimensions:
        if dimension not in forms:
            raise NotInvertible(_missing(dimension, axes), dimension)
    for position, axis in enumerate(axes):
        # A level that no dimension depends on, or that its own definition contradicts.
        if not any(axis in forms[dimension] for dimension in dimensions):
            raise NotInvertible(f"`{axis}` is determined by the other levels", position)
    return Inverse(forms, derived)


def closure(axes: Iterable[Axis]) -> set[Axis]:
    """The given axes, with those that they can be joined into or solved for."""
    forms: dict[Axis, Form] = {axis: {axis: 1} for axis in axes}
    _extend(forms)
    return set(forms)


def _extend(forms: dict[Axis, Form]) -> dict[Axis, int | None]:
    derived: dict[Axis, int | None] = {}
    while step := next((step for step in _steps(forms) if step[0] not in forms), None):
        found, forms[found], derived[found] = step
    return derived


def determined(axis: Axis, known: Iterable[Axis]) -> bool:
    """Whether `axis` can be computed from the `known` axes."""
    try:
        axis.at(dict.fromkeys(known, 0))
    except KeyError:
        return False
    return True


def _steps(forms: Mapping[Axis, Form]) -> Iterator[tuple[Axis, Form, int | None]]:
    for axis, form in forms.items():
        if isinstance(axis, Remainder) and as_quotient(axis.whole)[1] * axis.divisor <= MAX_EXTENT:
            if quotient := forms.get(axis.whole // axis.divisor):
                yield axis.whole, _combine(axis.divisor, quotient, 1, form), axis.divisor
        elif isinstance(axis, Skew):
            sign = -1 if isinstance(axis, Difference) else 1
            if right := forms.get(axis.right):
                yield axis.left, _combine(1, form, -sign, right), None
            if left := forms.get(axis.left):
                yield axis.right, _combine(sign, form, -sign, left), None


def _combine(a: int, first: Form, b: int, second: Form) -> Form:
    factors = {
        axis: a * first.get(axis, 0) + b * second.get(axis, 0) for axis in {**first, **second}
    }
    return {axis: factor for axis, factor in factors.items() if factor}


def _missing(dimension: Dimension, axes: Sequence[Axis]) -> str:
    if not any(dimension in axis.dimensions for axis in axes):
        return f"no level stores `{dimension}`"
    return (
        f"`{dimension}` cannot be recovered from the levels: each `x / c` needs its `x % c`, "
        "and each sum or difference needs one of its terms"
    )
