"""A run of nodes as one native call."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ust.planner.chain import Link, chained
from ust.planner.threads import get_num_threads

from ..interop.threads import follow_torch
from . import search
from .regions import Region
from .translation import Translation, memory_of

_address = torch.Tensor.data_ptr


class Segment:
    """A function of `inputs`, which reads them where they are and gives new `results`."""

    __name__ = "native_call"  # for FX

    def __init__(self, nodes: Sequence[Node], results: Sequence[Node], budget: float) -> None:
        translation = Translation(nodes, set(results))
        self.inputs, self._budget = translation.inputs, budget
        self._temporaries = translation.record.temporaries
        self._memories = [memory_of(each) for each in (*self.inputs, *results)]
        self.regions = [Region.of(*x, self._temporaries) for x in translation.record.statements]
        self._allocators = [_allocator(each) for each in results]
        # Dynamo guards the layouts of a graph's own inputs, but torch's kernels may choose theirs.
        self._unguarded = [
            (n, each.meta["val"].shape, each.meta["val"].stride(), _allocator(each))
            for n, each in enumerate(self.inputs)
            if each.op != "placeholder"
        ]
        self._bound: tuple[int, Callable[..., bool]] | None = None

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if self._bound is None or self._bound[0] != get_num_threads():
            follow_torch()
            self._bound = get_num_threads(), chained(self.links, self._memories, self._temporaries)
        tensors = list(inputs)
        for n, shape, strides, allocate in self._unguarded:
            if tensors[n].stride() != strides or tensors[n].shape != shape:
                tensors[n] = allocate().copy_(tensors[n])
        results = [allocate() for allocate in self._allocators]
        if self._bound[1](*map(_address, tensors), *map(_address, results)) and self._budget:
            # A rewrite has met a value that is not finite, where it may show.
            self._budget, self._bound = 0, None
            return self(*inputs)
        return results

    @property
    def links(self) -> list[Link]:
        uses = Counter(self.regions)
        return [Link(search.best(x, uses[x], self._budget), x.places) for x in self.regions]


def _allocator(node: Node) -> Callable[[], Any]:
    like = node.meta["val"]
    return partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device="cpu")
