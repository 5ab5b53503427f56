"""Binding an sGraph's tile sizes, once the real sizes are known."""

from itertools import product
from typing import NamedTuple

import numpy as np

from ust.formats.axes import Dimension

from .costs import Sizes, nanoseconds
from .program import domain_of
from .search import Example
from .sgraph import Kernel


class Tiling(NamedTuple):
    sides: dict[Dimension, int]
    nanoseconds: float


def tiling(kernel: Kernel, example: Example, threads: int, capacity: int) -> Tiling:
    """The fastest by the cost model whose workspaces fit in `capacity` bytes, or else the least."""
    domains = list(dict.fromkeys(map(domain_of, kernel.tiled)))
    stride = 1 + len(domains) // 4
    options = np.array(list(product(*(_sides(example.extents[d], stride) for d in domains))), float)
    sizes = Sizes.of(*example, dict(zip(domains, options.T)))
    sizes.zero, sizes.threads = np.zeros(len(options)), threads
    times = nanoseconds(kernel.cost(sizes))
    excess = np.maximum(kernel.workspace(sizes) - capacity, sizes.zero)
    best = np.lexsort([times, excess])[0]
    sides = {index: int(options[best, domains.index(domain_of(index))]) for index in kernel.tiled}
    return Tiling(sides, float(times[best]))


def _sides(extent: int, stride: int) -> list[int]:
    return [*(2**n for n in range(0, (extent - 1).bit_length(), stride)), extent]
