"""Dealing a tensor's entries among the parts of a sum of formats."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ust.formats.axes import Axis
from ust.formats.devices import module_of
from ust.formats.dtypes import Array
from ust.formats.format import TensorFormat
from ust.formats.storage import Storage, level_sizes
from ust.formats.validation import list_levels

_OCCUPANCY = 0.5  # below which a block or a diagonal is left to the next part


def split(listed: Storage, format: TensorFormat) -> Iterator[Storage]:
    """A sorted COO tensor, as one for each part. The last takes whatever the others leave."""
    for part in format.parts[:-1]:
        stop = max((k + 1 for k, level in enumerate(part.levels) if not level.full), default=0)
        group, sizes = groups(listed, part.axes[:stop])
        slots = math.prod(level_sizes(part, listed.shape)[stop:])
        taken = sizes[group] >= _OCCUPANCY * slots
        yield _selected(listed, taken)
        listed = _selected(listed, ~taken)
    yield listed


def groups(listed: Storage, axes: Sequence[Axis]) -> tuple[Array, Array]:
    """For each entry, which combination of coordinates it has; and how many have each."""
    module, count = module_of(listed.val), len(listed.val)
    point = {
        d: level["crd"].astype(np.int64)
        for d, level in zip(listed.format.dimensions, listed.indices)
    }
    key, combinations = module.zeros(count, np.int64), 1
    for axis in axes:
        low, high = axis.interval(listed.extents)
        coordinates, size = axis.at(point) - low, high - low
        if combinations * size >= 2**62:  # number the ones that occur, so that the key fits
            key, coordinates = (
                module.unique(each, return_inverse=True)[1] for each in (key, coordinates)
            )
            combinations = size = count
        key, combinations = key * size + coordinates, combinations * size
    if 0 < combinations <= count:  # no sort is needed
        sizes = module.bincount(key, minlength=combinations)
        return ((sizes > 0).cumsum() - 1)[key], sizes[sizes > 0]
    _, group, sizes = module.unique(key, return_inverse=True, return_counts=True)
    return group, sizes


def _selected(listed: Storage, kept: Array) -> Storage:
    indices = list_levels(level["crd"][kept] for level in listed.indices)
    return Storage(listed.format, listed.shape, indices, listed.val[kept])
