"""A run of nodes as one native call."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ust.planner.pipelines.chain import Link, chained
from ust.planner.threads import get_num_threads

from ..interop.threads import TorchThreads
from . import search
from .regions import Region
from .translation import Translation, memory_of

_address = torch.Tensor.data_ptr


class _Expected(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, node: Node) -> "_Expected":
        return cls((like := node.meta["val"]).shape, like.stride(), like.dtype)

    @property
    def allocator(self) -> Callable[[], Any]:
        return partial(
            torch.empty_strided, self.shape, self.strides, dtype=self.dtype, device="cpu"
        )

    def imposed(self, tensor: torch.Tensor) -> torch.Tensor:
        """The stride of an axis of extent 1 means nothing, and often differs."""
        pairs = zip(self.shape, self.strides, tensor.stride())
        is_placed = all(extent == 1 or ours == theirs for extent, ours, theirs in pairs)
        if is_placed and (tensor.shape, tensor.dtype) == (self.shape, self.dtype):
            return tensor
        return self.allocator().copy_(tensor)


class Segment:
    """A function of `inputs`, which reads them where they are and gives new `results`.

    If the graph `is_guarded`, Dynamo has checked the layouts of its own inputs, such as hundreds of
    parameters. Others are checked here, since torch's kernels do not always do as they foretold.
    """

    def __init__(
        self, nodes: Sequence[Node], results: Sequence[Node], budget: float, is_guarded: bool
    ) -> None:
        translation = Translation(nodes, set(results))
        self.inputs, self._budget = translation.inputs, budget
        self._temporaries = translation.record.temporaries
        self._memories = [memory_of(each) for each in (*self.inputs, *results)]
        self._regions = [Region.of(*x, self._temporaries) for x in translation.record.statements]
        self._allocators = [_Expected.of(each).allocator for each in results]
        self._checked = [
            (n, _Expected.of(each))
            for n, each in enumerate(self.inputs)
            if not (is_guarded and each.op == "placeholder")
        ]
        self._bound: tuple[int, Callable[..., bool]] | None = None

    def native_call(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if (bound := self._bound) is None or bound[0] != get_num_threads():
            links = self.links  # the search runs on operands of its own
            with TorchThreads():
                run = chained(links, self._memories, self._temporaries)
            bound = self._bound = get_num_threads(), run
        tensors = list(inputs)
        for n, expected in self._checked:
            if ((tensor := tensors[n]).shape, tensor.stride(), tensor.dtype) != expected:
                tensors[n] = expected.imposed(tensor)
        results = [allocate() for allocate in self._allocators]
        if bound[1](*map(_address, tensors), *map(_address, results)):
            # A rewrite has met a value that is not finite, where it may show. None is used again.
            self._budget, self._bound = 0, None
            return self.native_call(*inputs)
        return results

    @property
    def links(self) -> list[Link]:
        uses = Counter(self._regions)
        pipelines = {each: search.best(each, count, self._budget) for each, count in uses.items()}
        return [Link(pipelines[each], each.places) for each in self._regions]
