"""A sparse matrix whose rows are dealt among the ranks of `torch.distributed`."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from ust.formats.format import TensorFormat

from ..creation import asarray, from_levels
from ..gradients.carriers import as_torch
from ..tensor import Tensor

Map: TypeAlias = Callable[[torch.Tensor], torch.Tensor]


class _Linear(torch.autograd.Function):
    """A linear map, given with its adjoint."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, function: Map, adjoint: Map) -> torch.Tensor:
        ctx.maps = adjoint, function
        return function(x)

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _linear(cotangent, *ctx.maps), None, None


_linear: Callable[..., torch.Tensor] = _Linear.apply


def _shared(x: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    """What every rank holds, for each to use in its own part: so their gradients add up."""

    def total(part: torch.Tensor) -> torch.Tensor:
        part = part.resolve_conj().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(part, group=group)
        return part

    return _linear(x, torch.Tensor.detach, total)


class Sharded:
    """The matrix that the ranks' `local` rows make, one under another. Every rank makes every call.

    `rows` is the slice of the whole that this rank holds.
    """

    def __init__(self, local: Any, group: dist.ProcessGroup | None = None) -> None:
        self.local, self.group = _matrix(local), group
        shapes = _from_every_rank(self.local.shape, group)
        if len({columns for _, columns in shapes}) > 1:
            raise ValueError(f"the ranks' rows must be equally long, but their shapes are {shapes}")
        bounds = list(accumulate((rows for rows, _ in shapes), initial=0))
        self._windows = [slice(*ends) for ends in pairwise(bounds)]
        self.rows = self._windows[dist.get_rank(group)]
        self.shape = bounds[-1], self.local.shape[1]

    def with_values(self, values: Any) -> Sharded:
        """The same pattern, with other values for this rank's entries."""
        other = copy(self)
        other.local = self.local.with_values(values)
        return other

    def __matmul__(self, x: torch.Tensor) -> torch.Tensor:
        """The whole product on every rank, from the whole `x`. All ranks compute the same loss."""
        return self.gather(self.local_product(x))

    def local_product(self, x: torch.Tensor) -> torch.Tensor:
        """This rank's rows of the product with the whole `x`. The ranks' losses add up."""
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.ndim not in (1, 2):
            raise TypeError("a sharded matrix multiplies a dense torch vector or matrix")
        return self.local @ _shared(x, self.group)

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """The whole of an array of which each rank holds its `rows`."""
        if len(rows) != (count := self.local.shape[0]):
            raise ValueError(f"this rank holds {count} rows of the matrix, but gave {len(rows)}")
        return _linear(rows, self._gathered, lambda whole: whole[self.rows].clone())

    def _gathered(self, rows: torch.Tensor) -> torch.Tensor:
        whole = rows.new_empty(self.shape[0], *rows.shape[1:])
        whole[self.rows] = rows
        for rank, window in enumerate(self._windows):  # gloo's all_gather wants equal sizes
            dist.broadcast(whole[window], group=self.group, group_src=rank)
        return whole

    def __repr__(self) -> str:
        return (
            f"ust.torch.Sharded of shape {self.shape} on {len(self._windows)} ranks: this one has "
            f"rows {self.rows.start:,} to {self.rows.stop:,} and {self.local.nse:,} stored values"
        )


def shard(
    matrix: Any, group: dist.ProcessGroup | None = None, format: TensorFormat | str = "csr"
) -> Sharded:
    """Each rank gives the same matrix, and keeps a copy of rows with its share of the entries."""
    whole = _matrix(matrix).convert("csr")
    seen = _from_every_rank((whole.shape, whole.nse), group)
    if len(set(seen)) > 1:
        raise ValueError(f"every rank must give the same matrix; shapes and entries are {seen}")
    pos = as_torch(whole.pos(1).astype("int64")).cpu()
    start, stop = _balanced(pos, len(seen))[dist.get_rank(group) :][:2]
    entries = slice(int(pos[start]), int(pos[stop]))
    local = from_levels(
        "csr",
        (stop - start, whole.shape[1]),
        {1: whole.pos(1)[start : stop + 1] - entries.start},
        {1: whole.crd(1)[entries]},
        _shared(as_torch(whole), group)[entries],
    )
    return Sharded(local.convert(format), group)


def _balanced(pos: torch.Tensor, ranks: int) -> list[int]:
    """The first row of each rank, and the end: the nearest to an even share of the entries."""
    shares = torch.arange(1, ranks) * pos[-1] // ranks
    cuts = torch.searchsorted(pos[:-1] + pos[1:], 2 * shares)
    return [0, *cuts.tolist(), len(pos) - 1]


def _matrix(matrix: Any) -> Tensor:
    tensor = asarray(matrix)
    if tensor.ndim != 2:
        raise ValueError(f"only a matrix can be sharded, not a tensor of shape {tensor.shape}")
    return tensor


def _from_every_rank(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
