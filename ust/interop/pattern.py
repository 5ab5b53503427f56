"""Index arrays that many tensors can count on, because nobody can change them."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ust.formats.devices import module_of
from ust.formats.dtypes import Array
from ust.formats.storage import Storage
from ust.planner import recycling

Order = tuple[int, ...]


def copied(indices: Sequence[Mapping[str, Array]]) -> tuple[dict[str, Array], ...]:
    return tuple(
        [{name: recycling.copy(array) for name, array in level.items()} for level in indices]
    )


class Pattern:
    """Patterns compare by identity. The values in `storage` are zeros that take no memory."""

    def __init__(self, storage: Storage, source: tuple[Pattern, Order] | None = None) -> None:
        self.storage = storage
        self.programs: dict[Hashable, Any] = {}  # bound to the index arrays, but to no values
        self._transposes: dict[Order, Pattern] = {}
        # Weak, since a cycle would keep the arrays until the next collection.
        self._source = source and (weakref.ref(source[0]), source[1])
        self._descriptions: dict[Hashable, dict[str, Any]] = {}

    @classmethod
    def of(cls, storage: Storage, copy: bool) -> Pattern:
        val, module = storage.val, module_of(storage.val)
        zero = module.zeros(1, val.dtype)
        if module is np:  # in a tenth of the time
            zeros = np.ndarray(val.shape, val.dtype, zero, 0, (0,) * val.ndim)
        else:
            zeros = module.broadcast_to(zero[0], val.shape)
        indices = copied(storage.indices) if copy else storage.indices
        bare = Storage(storage.format, storage.shape, indices, zeros, storage.inside)
        if module is not np:  # finding it again would make the host wait
            vars(bare)["longest_segment"] = storage.longest_segment
        return cls(bare)

    def holding(self, val: Array) -> Storage:
        """These slots with values of their shape. What `Storage` caches is worked out once."""
        layout = val.dtype, val.strides
        if (description := self._descriptions.get(layout)) is None:
            description = self._descriptions[layout] = vars(self.storage).copy()
            description.pop("type", None)
        elif "type" not in description:  # a second tensor, so more are likely to come
            second = replace(self.storage, val=val)
            description.update(type=second.type, bounds=second.bounds, device=second.device)
        storage = object.__new__(Storage)
        storage.__dict__.update(description, val=val)
        return storage

    def transposed(self, order: Order) -> Pattern:
        """The same object each time, and the original after transposing back."""
        if (known := self._transposes.get(order)) is not None:
            return known
        if order == tuple(range(len(order))):
            return self
        if self._source and (source := self._source[0]()):
            return source.transposed(tuple(self._source[1][d] for d in order))
        return self._transposes.setdefault(
            order, Pattern(self.storage.transposed(order), (self, order))
        )

    def matches(self, storage: Storage) -> bool:
        """Whether the arrays that this pattern was copied from still hold the same indices."""
        pairs = zip(self.storage.arrays[:-1], storage.arrays)
        return all(bool((ours == theirs).all()) for ours, theirs in pairs)
