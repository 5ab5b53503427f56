"""What `layer.weight` is while torch compiles a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import operators, uses
from .layouts import Layout
from .uses import Part


class TracedWeight:
    """Only the weight's values enter the graph, as an ordinary tensor."""

    def __init__(self, layout: Layout, stored: torch.Tensor, part: Part) -> None:
        # To torch, `layout` means something else.
        self.slots, self.stored, self.part = layout, stored, part
        self.dtype, self.device, self.ndim = stored.dtype, stored.device, len(layout.shape)
        self.requires_grad = stored.requires_grad
        shape = part.stop - part.start, *layout.shape[1:]
        self.shape = torch.Size(shape[::-1] if part.transposed else shape)

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: Any,
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        name, options = function.__name__, options or {}
        if name == uses.ATTENTION:
            return uses.attention(*arguments, **options)
        product = uses.product_of(name, arguments, options)
        if product is not None and isinstance(self := product.weight, TracedWeight):
            if not product.obstacle(self.slots.shape, self.part):
                product = uses.Product(_plain(product.x), self, _plain(product.bias), *product[3:])
                return operators.multiply(self.slots, self.stored, self.part, product)
        return function(*_plain(arguments), **{key: _plain(each) for key, each in options.items()})

    def dense(self) -> torch.Tensor:
        return self.part.of(operators.dense(self.slots, self.stored))

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def to(self, *arguments: Any, **options: Any) -> TracedWeight:
        return TracedWeight(self.slots, self.stored.to(*arguments, **options), self.part)

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT"):
            return self._viewed(name)()
        if name in ("t", "transpose", "chunk", "split"):
            return self._viewed(name)
        return getattr(self.dense(), name)

    def __rmatmul__(self, other: torch.Tensor) -> torch.Tensor:
        return torch.matmul(other, self)  # type: ignore[arg-type]

    def _viewed(self, name: str) -> Callable[..., Any]:
        def method(*arguments: Any, **options: Any) -> Any:
            parts = self.part.viewed(name, *arguments, **options) if self.ndim == 2 else None
            if parts is None:
                found = getattr(self.dense(), name)
                return found if name in ("T", "mT") else found(*arguments, **options)
            if isinstance(parts, list):
                return tuple(TracedWeight(self.slots, self.stored, part) for part in parts)
            return TracedWeight(self.slots, self.stored, parts)

        return method


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_plain(each) for each in value])
    return value.dense() if isinstance(value, TracedWeight) else value
