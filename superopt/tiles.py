"""Binding an sGraph's tile sizes, once the real sizes are known."""

from collections.abc import Mapping
from itertools import product

import numpy as np

from ust.formats.axes import Dimension

from .costs import Sizes, nanoseconds
from .program import domain_of
from .search import Example
from .sgraph import Kernel

_SPARE_TILES = 0.5  # for each thread: how long the last to finish is expected to run on alone


def tile_sizes(
    kernel: Kernel, example: Example, threads: int, capacity: int
) -> Mapping[Dimension, int]:
    """The fastest by the cost model whose workspaces fit in `capacity` bytes, or else the least."""
    if not kernel.tiled:
        return {}
    domains = list(dict.fromkeys(map(domain_of, kernel.tiled)))
    stride = 1 + len(domains) // 4
    sides = [_sides(example.extents[domain], stride) for domain in domains]
    options = np.array(list(product(*sides)), float).T
    sizes = Sizes.of(*example, dict(zip(domains, options)))
    waves = kernel.tiles(sizes) / threads
    time = nanoseconds(kernel.cost(sizes)) * (np.ceil(waves) + _SPARE_TILES * (threads > 1)) / waves
    excess = np.maximum(kernel.workspace(sizes) - capacity, 0) + sizes.zero
    best = options[:, np.lexsort([time, excess])[0]]
    return {index: int(best[domains.index(domain_of(index))]) for index in kernel.tiled}


def _sides(extent: int, stride: int) -> list[int]:
    return [*(2**n for n in range(0, max(extent - 1, 0).bit_length(), stride)), max(extent, 1)]
