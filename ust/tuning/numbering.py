"""Following a tensor's stored values through a conversion, by converting their numbers instead."""

from dataclasses import replace

import numpy as np

from ust.formats.devices import module_of
from ust.formats.dtypes import Array, narrowest_index_type
from ust.formats.format import as_format
from ust.formats.levels.coded import offsets
from ust.formats.storage import Storage
from ust.formats.validation import validated, whole_root
from ust.planner.candidates import Candidate
from ust.planner.conversions import conversion, splitting

from ..creation import from_coords
from ..interop import View
from ..sums import Sum
from ..tensor import Tensor
from .report import Report
from .tuned import Tuned


class Numbering:
    """`entries` is the pattern as sorted, unique COO, whose values number the entries from 1."""

    def __init__(self, tensor: Tensor) -> None:
        view = tensor.parts[0]._current()
        storage, self.library, self.module = view.storage, view.library, module_of(view.storage.val)
        # For duplicates: the stored values that are inside the tensor, and the entry of each.
        self._duplicates: tuple[Array, Array] | None = None
        with self.library.working():
            if isinstance(tensor, Sum):
                self.values, numbered = self._joined(tensor)
            else:
                self.values, numbered = storage.val.reshape(-1), self._numbered(storage)
            if not numbered.format.is_unique:
                listed = conversion.listed(numbered)
                self._duplicates = listed.val - 1, splitting.groups(listed, listed.format.axes)[0]
            entries = _listed(numbered)
            if self._duplicates is not None:
                entries = replace(entries, val=self._numbers(len(entries.val)))
        self.entries = Tensor(View.of(entries, self.library))

    def build(self, candidate: Candidate, report: Report) -> Tuned:
        """The tensor in a candidate's format, with its values still to be set."""
        parts, selections = [], []
        with self.library.working():
            for numbered in self.entries.convert(candidate.format).parts:
                storage = numbered._own()
                val = self.module.zeros(storage.val.shape, self.values.dtype)
                parts.append(Tensor(View.of(replace(storage, val=val), self.library, owned=True)))
                selections.append(self._selection(storage.val.reshape(-1)))
        return Tuned(parts, selections, candidate.hints, report)

    def _numbered(self, storage: Storage) -> Storage:
        return replace(storage, val=self._numbers(storage.val.size).reshape(storage.val.shape))

    def _joined(self, tensor: Sum) -> tuple[Array, Storage]:
        """The values of a sum, one part after another, and COO with their numbers.

        Those of a tuned tensor are in the order of its own original.
        """
        module, coo = self.module, as_format("coo", tensor.ndim)
        selections = tensor._selections if isinstance(tensor, Tuned) else ()
        values = module.zeros(selections[0].shape[1] if selections else tensor.nse, tensor.dtype)
        pieces, start = [], 0
        for n, part in enumerate(tensor.parts):
            storage = part._own()
            listed = _listed(self._numbered(storage))
            coords, slots = _coordinates(listed), listed.val - 1
            if selections:
                places = module.zeros(part.nse, np.int64)
                places[slots] = module.arange(len(slots))
                slots, stored = _coordinates(selections[n].convert("coo")._own())
                coords = [column[places[slots]] for column in coords]
                first = module.unique(slots, return_index=True)[1]  # takes its duplicates' total
                values[stored[first]] = storage.val.reshape(-1)[slots[first]]
            else:
                stored = slots.astype(np.int64) + start
                values[start : start + part.nse] = storage.val.reshape(-1)
                start += part.nse
            pieces.append([each.astype(np.int64) for each in (*coords, stored)])
        rows, *columns, stored = (module.concatenate(each) for each in zip(*pieces))
        levels = [whole_root(rows), *({"crd": column} for column in columns)]
        return values, validated(coo, tensor.shape, levels, stored + 1)

    def _numbers(self, count: int) -> Array:
        return self.module.arange(1, count + 1, dtype=narrowest_index_type(0, count + 1, 32))

    def _selection(self, numbers: Array) -> Tensor:
        module, real, shape = self.module, numbers > 0, (len(numbers), len(self.values))
        if self._duplicates is None:
            crd = numbers[real] - 1
            indices: tuple[dict[str, Array], ...] = ({}, {"pos": offsets(real), "crd": crd})
            ones = module.broadcast_to(module.ones(1, bool), len(crd))
            return Tensor(View.of(Storage(as_format("csr", 2), shape, indices, ones), self.library))
        stored, entry = self._duplicates
        slots = module.full(self.entries.nse, -1, np.int64)
        slots[numbers[real] - 1] = module.flatnonzero(real)
        here = slots[entry] >= 0
        coords = slots[entry[here]], stored[here]
        return from_coords(coords, module.ones(len(coords[0]), bool), shape, "csr")


def _listed(storage: Storage) -> Storage:
    return conversion.convert(storage, as_format("coo", len(storage.shape)), storage.val.dtype)


def _coordinates(listed: Storage) -> list[Array]:
    return [level["crd"] for level in listed.indices]
