"""A tensor in a format that ust chose, which behaves as the tensor that it came from."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from ust.formats.devices import module_of
from ust.formats.dtypes import BOOL, FLOAT16, Array, DType, is_bfloat16
from ust.formats.format import as_format
from ust.planner.problem import Hints

from .. import binding, operations
from ..gradients import wanted
from ..interop import View, library_of
from ..interop import values as given_values
from ..interop.view import Origin
from ..products import Options
from ..sums import Sum
from ..tensor import Tensor
from .report import Report


class Tuned(Sum):
    """Each part has a selection: a matrix from the original's stored values to the part's slots.

    It reloads values, and its empty rows are the slots that hold no entry.
    """

    __slots__ = ("_hidden", "_mirror", "_selections", "hints", "report")
    _selections: tuple[Tensor, ...]

    def __init__(
        self,
        parts: Sequence[Tensor],
        selections: Sequence[Tensor],
        hints: Hints,
        report: Report,
        mirror: Tuned | None = None,
    ) -> None:
        super().__init__(parts)
        _check_selections(parts, selections, mirror)
        self._selections, self._mirror = tuple(selections), mirror
        self.hints, self.report = hints, report
        for part in parts:
            part._current().hints = hints
        with self._view.library.working():
            self._hidden = any(
                part.format.has_fill and not _is_entry(each).all()
                for part, each in zip(parts, selections)
            )

    @property
    def val(self) -> Array:
        """Read-only: a write would miss the transposed copy, and could reach the fill."""
        val = super().val
        if self.device == "cpu":
            val.flags.writeable = False
        return val

    def with_mirror(self, mirror: Tuned) -> Tuned:
        """This tensor, with a copy of its transpose for the products that go the other way."""
        report = replace(self.report, transposed=mirror.report)
        return Tuned(self.parts, self._selections, self.hints, report, mirror)

    def set_values(self, values: Any) -> None:
        """Load new values, in the order of the original's `val`: a SciPy matrix's `data`."""
        if not self._view.shared:
            raise ValueError("the tensor follows the array given to `with_values`; write to that")
        if wanted(values):
            raise ValueError("set_values would lose the gradient; use `T.with_values(values)`")
        library = library_of(values)
        flat, expected = library.native(values).reshape(-1), self._selections[0].shape[1]
        if len(flat) != expected:
            raise ValueError(
                f"the tensor was tuned from {expected:,} stored values, not {len(flat):,}"
            )
        with library.working():
            array = library.array(flat)
            given, own = (FLOAT16 if is_bfloat16(x) else x for x in (array.dtype, self.dtype))
            if not np.can_cast(given, own, "same_kind"):
                raise TypeError(f"the tensor holds {self.dtype}; cast the {array.dtype} values")
            array = array.astype(self.dtype, copy=False)
            targets = [
                (selection, part._own().val.reshape(-1))
                for each in (self, *self._mirrors)
                for part, selection in zip(each.parts, each._selections)
            ]
            if any(module_of(array).may_share_memory(array, val) for _, val in targets):
                array = array.copy()
            for selection, val in targets:
                _select(selection, array, val)

    def values(self) -> Any:
        """In the original's order, as `set_values` and `with_values` take them."""
        from .numbering import Numbering

        if self._view.origin is not None:
            return self._view.origin.tensor
        with self._view.library.working():
            return self._view.library.adopt(Numbering(self).values)

    def _value_shapes(self) -> tuple[tuple[int, ...], ...]:
        return ((self._selections[0].shape[1],),)

    def _over(self, values: View) -> Tuned:
        parts = [
            Tensor(_gathered(part._current().bare(), selection, values))
            for part, selection in zip(self._parts, self._selections)
        ]
        mirror = self._mirrored(lambda mirror: mirror._over(values))
        return Tuned(parts, self._selections, self.hints, self.report, mirror)

    def _whole(self) -> Tensor:
        return reduce(operator.add, map(_entries, self.parts, self._selections))

    @property
    def _mirrors(self) -> list[Tuned]:
        return [] if self._mirror is None else [self._mirror]

    def _mirrored(self, function: Callable[[Tuned], Tuned]) -> Tuned | None:
        return None if self._mirror is None else function(self._mirror)

    def _has_hidden_fill(self) -> bool:
        return self._hidden

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> Tuned:
        parts, selections = (list(map(function, each)) for each in (self.parts, self._selections))
        mirror = self._mirrored(lambda each: each._mapped(function))
        return Tuned(parts, selections, self.hints, self.report, mirror)

    def _cast(self, dtype: DType) -> Tuned:
        parts = [part._cast(dtype) for part in self.parts]
        mirror = self._mirrored(lambda each: each._cast(dtype))
        return Tuned(parts, self._selections, self.hints, self.report, mirror)

    def _serving(self, on_left: bool) -> Sum:
        if self._mirror is None or on_left:
            return self
        flipped = self._mirror.T
        assert isinstance(flipped, Tuned)
        return flipped

    def _transposed(self, order: tuple[int, ...]) -> Tensor:
        if self._mirror is not None and order == (1, 0):
            mirror = self._mirror
            back = Tuned(self.parts, self._selections, self.hints, self.report)
            return Tuned(mirror.parts, mirror._selections, mirror.hints, mirror.report, back)
        if order == tuple(range(self.ndim)):
            return copy(self)  # transposes are kept, and a tensor must not keep itself
        return Tuned(
            [part.transpose(order) for part in self.parts], self._selections, Hints(), self.report
        )

    def __matmul__(self, other: Any) -> Any:
        if self._hidden or len(self._parts) > 1:
            return super().__matmul__(other)
        return self._parts[0] @ other

    def _multiply(
        self, on_left: bool, dense: Any, out: Any, options: Options, factors: list[complex]
    ) -> Any:
        if self._mirror is not None and not on_left:
            return self._serving(on_left)._multiply(False, dense, out, options, factors)
        if self._hidden and self.device != "cpu":  # reading an alarm would make the host wait
            return binding.multiply(self._current(), on_left, dense, out, options, factors)
        if self._hidden or len(self._parts) > 1:
            return super()._multiply(on_left, dense, out, options, factors)
        return binding.multiply(self._parts[0]._current(), on_left, dense, out, options, factors)


def _check_selections(
    parts: Sequence[Tensor], selections: Sequence[Tensor], mirror: Tuned | None
) -> None:
    """They may come from a file."""
    found = [(each.shape[0], each.format.canonical) for each in selections]
    if found != [(part.nse, as_format("csr", 2)) for part in parts]:
        raise ValueError("a tuned tensor needs a CSR selection with a row for each of its slots")
    every = [*selections, *(() if mirror is None else mirror._selections)]
    sources = {(each.shape[1], each.device, each.dtype) for each in every}
    if len(sources) != 1 or every[0].dtype != BOOL:
        raise ValueError("the selections must be boolean, and select from the same values")
    first = parts[0]
    if mirror is not None and (mirror.shape[::-1], mirror.dtype) != (first.shape, first.dtype):
        raise ValueError("the transposed copy must have the transposed shape and the same type")


def _gathered(bare: View, selection: Tensor, values: View) -> View:
    """Nothing tells when values are written to, so asking whether they are current reloads them."""
    source, shape = values.storage.val, bare.storage.val.shape
    with values.library.working():
        val = module_of(source).empty(shape, source.dtype)

    def reload() -> bool:
        with values.library.working():
            _select(selection, source, val.reshape(-1))
        return True

    reload()
    return replace(
        bare.with_values(val, values.library),
        unchanged=lambda: values.unchanged() and reload(),
        renew=lambda: _gathered(bare, selection, given_values.renewed(values, bare.storage)),
        shared=False,
        origin=values.origin
        and Origin(values.origin.tensor, lambda flat: (selection @ flat).reshape(shape)),
    )


def _select(selection: Tensor, values: Array, slots: Array) -> None:
    operations.matmul(selection, _reals(values), _reals(slots))


def _reals(values: Array) -> Array:
    """Complex values as pairs, since a complex one times infinity has a NaN in it."""
    if values.dtype.kind != "c":
        return values
    return module_of(values).ascontiguousarray(values).view(values.real.dtype).reshape(-1, 2)


def _is_entry(selection: Tensor) -> Any:
    """For each slot."""
    pos = selection._own().indices[1]["pos"]
    return pos[1:] > pos[:-1]


def _entries(part: Tensor, selection: Tensor) -> Tensor:
    """A part's real entries as COO, those that are zero included."""
    view = part._current()
    storage, module = view.storage, module_of(view.storage.val)
    with view.library.working():
        numbers = (module.arange(1, part.nse + 1) * _is_entry(selection)).reshape(storage.val.shape)
        numbered = Tensor(View.of(replace(storage, val=numbers), view.library))
        listed, values = numbered.convert("coo")._current(), storage.val.reshape(-1)
    return Tensor(listed.derive(lambda each: replace(each, val=values[each.val - 1])))
