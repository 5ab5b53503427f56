"""What torch sees of a CSR pattern, and the patterns that have been computed from that."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ust.formats.format import as_format

from ..creation import from_levels
from ..gradients.carriers import as_torch, carrying
from ..interop import View
from ..interop.pattern import Pattern
from ..tensor import Tensor

_CSR = as_format("csr", 2)
_MOST_RELATIVES = 2
_structures: WeakKeyDictionary[Pattern, Structure] = WeakKeyDictionary()


def is_csr(value: Any) -> bool:
    return type(value) is Tensor and value._view.storage.format.canonical == _CSR


def as_csr(tensor: Tensor) -> Tensor:
    return tensor if is_csr(tensor) else tensor.convert(_CSR)


class Structure:
    def __init__(self, view: View) -> None:
        level, self.shape = view.storage.indices[1], view.storage.shape
        with view.library.working(), torch.inference_mode(False):
            self.pos, self.crd = (as_torch(level[name].astype("int64")) for name in ("pos", "crd"))
            self.lengths = self.pos.diff()
        self.relatives: deque[View] = deque(maxlen=_MOST_RELATIVES)
        self._uses = 0
        self._by_columns: tuple[View, torch.Tensor] | None = None

    @classmethod
    def of(cls, view: View) -> Structure:
        pattern = view.pattern
        known = _structures.get(pattern)
        if known is None or known.pos._version or known.crd._version:  # someone wrote to them
            known = _structures[pattern] = cls(view)
        return known

    def has(self, pos: torch.Tensor, crd: torch.Tensor, shape: Sequence[int]) -> bool:
        pairs = (self.pos, pos), (self.crd, crd)
        return tuple(shape) == self.shape and all(
            a is b or (a.device == b.device and torch.equal(a, b)) for a, b in pairs
        )

    def by_columns(self, csr: Tensor) -> Tensor:
        """The same matrix as CSC, if the pattern has come up before, and so may repay sorting."""
        self._uses += 1
        if self._uses == 1:
            return csr
        if self._by_columns is None:
            numbers = torch.arange(csr.nse, device=csr.device)
            numbered = csr.with_values(numbers).convert("csc")
            self._by_columns = numbered._current().bare(), as_torch(numbered)
        slots, order = self._by_columns
        return carrying(slots, as_torch(csr).index_select(0, order))


def built(
    source: View, pos: torch.Tensor, crd: torch.Tensor, values: torch.Tensor, shape: Sequence[int]
) -> Tensor:
    """A CSR matrix whose indices were computed from those of `source`.

    A model that normalises its graph in every step gets one pattern, and one set of programs.
    """
    relatives = Structure.of(source).relatives
    for known in (source, *relatives):
        if Structure.of(known).has(pos, crd, shape):
            return Tensor(known).with_values(values)
    slots = from_levels("csr", shape, {1: pos}, {1: crd}, values)._current().bare()
    Structure.of(slots).relatives = deque(maxlen=0)  # or a chain of matrices would never be freed
    relatives.append(slots)
    return Tensor(slots).with_values(values)
