"""A sparse weight in dense memory, for state dicts and for whatever asks for an address.

Each call on a mirror first brings the memory up to date, and then stores what it wrote.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..uncompiled import uncompiled
from . import uses

if TYPE_CHECKING:
    from .weights import Weight


class Memory:
    """The dense copy of a weight that all of its mirrors share."""

    def __init__(self, weight: Weight, stored: torch.Tensor, dtype: torch.dtype) -> None:
        self.weight, self.stored = weight, stored
        with torch.inference_mode(False):  # an inference tensor would not count the writes to it
            self.dense = self._contents().to(dtype)
        self._note_values()
        weight.detached[id(self)] = self

    @classmethod
    def of(cls, weight: Weight, stored: torch.Tensor) -> Self:
        for each in list(weight.detached.values()):
            if type(each) is cls and each.stored is stored:
                if (each.dense.dtype, each.dense.device) == (stored.dtype, stored.device):
                    each.refresh()
                    return each
        return cls(weight, stored, stored.dtype)

    def mirror(self, like: torch.Tensor | None = None) -> Mirror:
        """Of the whole, or with the type and the place that `like` has in its own memory."""
        like = self.dense if like is None else like
        with torch.inference_mode(False):
            place = like.storage_offset(), like.shape, like.stride()
            view = self.dense.new_empty(0, dtype=like.dtype)
            return Mirror(view.set_(self.dense.untyped_storage(), *place), self)

    def refresh(self) -> None:
        """Values are compared, since fused optimisers and `.data` leave no other sign."""
        layout, bits = self._seen
        has_same_values = bits.is_meta or bits.equal(_bits(self.stored))
        if not has_same_values or layout is not self.weight.layout:
            self.dense.copy_(self._contents())
            self._note_values()

    def store(self) -> None:
        self._write()
        self._note_values()

    def _contents(self) -> torch.Tensor:
        return self.weight.layout.scatter(self.stored.detach())

    def _write(self) -> None:
        self.weight.write(self.stored, self.dense)

    def _note_values(self) -> None:
        self._seen = self.weight.layout, _bits(self.stored).clone()


class Original(Memory):
    """What a mask multiplies, so that nothing outside the pattern counts."""

    def _write(self) -> None:
        self.stored.detach().copy_(self.weight.layout.gather(self.dense))


class Marks(Memory):
    """A mask, which the pattern stands for."""

    def _contents(self) -> torch.Tensor:
        return self.weight.layout.kept().to(self.stored.device)

    def _write(self) -> None:
        if not self.dense.equal(marks := self._contents().to(self.dense)):
            self.dense.copy_(marks)
            raise RuntimeError(
                "the mask of a sparse weight is its pattern, so it cannot be changed in place; "
                "skip the masks, or give new ones to `load_state_dict`"
            )


def _bits(values: torch.Tensor) -> torch.Tensor:
    """In which a NaN equals itself."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}
    return values.detach().view(integers.get(values.element_size(), torch.int64))


class Mirror(torch.Tensor):
    """A view of a weight's `Memory`. Copies and pickles of it are plain tensors."""

    memory: Memory

    def __new__(cls, view: torch.Tensor, memory: Memory) -> Mirror:
        self = cls._make_subclass(cls, view)
        self.memory = memory
        return self

    @classmethod
    @uncompiled
    def __torch_function__(
        cls,
        function: Any,
        types: Any,
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        options = options or {}

        def call() -> Any:
            if set(types) <= {cls, torch.Tensor}:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*arguments, **options)
            # Another subclass has its turn, and sees plain tensors.
            plain, keywords = tree_map_only(cls, cls._plain, (tuple(arguments), options))
            return function(*plain, **keywords)

        if uses.name_of(function) in uses.METADATA:
            return call()
        mirrors = [each for each in tree_leaves((tuple(arguments), options)) if type(each) is cls]
        return _in_step(call, mirrors, uses.writes_unseen(function, options))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return deepcopy(self._plain(), memo)

    def __copy__(self) -> torch.Tensor:
        return self.detach()

    def __setattr__(self, name: str, value: Any) -> None:
        """`nn.Parameter` only flags a subclass, but a model needs a plain parameter of its own."""
        if name == "_is_param":
            self.data = self.detach().clone()
            del self.memory
            name, value = "__class__", torch.nn.Parameter
        super().__setattr__(name, value)

    def _plain(self) -> torch.Tensor:
        self.memory.refresh()
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach()


def _in_step(call: Callable[[], Any], mirrors: Sequence[Mirror], writes_unseen: bool) -> Any:
    memories = {each.memory for each in mirrors}
    for memory in memories:
        memory.refresh()
    before = _versions(mirrors)
    result = call()
    changes = zip(mirrors, before, _versions(mirrors))
    for memory in {each.memory for each, old, new in changes if writes_unseen or old != new}:
        memory.store()

    def followed(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_conj():
            return tensor
        for memory in memories:
            if torch._C._is_alias_of(tensor, memory.dense):  # type: ignore[attr-defined]
                return memory.mirror(tensor)
        return tensor

    if isinstance(result, np.ndarray) and not result.flags.owndata:
        result.flags.writeable = False  # nothing would notice a write
    return tree_map_only(torch.Tensor, followed, result)


def _versions(mirrors: Sequence[Mirror]) -> list[int]:
    with torch._C.DisableTorchFunctionSubclass():
        return [each._version for each in mirrors]
