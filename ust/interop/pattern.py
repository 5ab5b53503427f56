"""Index arrays that many tensors can count on, because nobody can change them."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ust.formats.devices import module_of
from ust.formats.dtypes import Array
from ust.formats.storage import Storage

Order = tuple[int, ...]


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
        module = module_of(storage.val)
        zero = module.zeros((), storage.val.dtype)
        bare = replace(storage, val=zero)
        zeros = module.broadcast_to(zero, storage.val.shape)
        bare = replace(bare.copy() if copy else bare, val=zeros)
        if storage.device is not None:  # finding it again would make the host wait
            vars(bare)["longest_segment"] = storage.longest_segment
        return cls(bare)

    def holding(self, val: Array) -> Storage:
        """These slots with values of their shape. What `Storage` caches is worked out once."""
        layout = val.dtype, val.strides
        if (description := self._descriptions.get(layout)) is None:
            first = replace(self.storage, val=val)
            first.type, first.bounds, first.device  # noqa: B018
            description = vars(self.storage) | vars(first) | {"val": None}
            self._descriptions[layout] = description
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
