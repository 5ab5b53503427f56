"""How many points the patterns of several operands have in common, from a few statistics.

Entries are taken to be spread independently, except for skew: a few coordinates that hold most of
them. Two operands that are both skewed along an index may meet there far more often than chance
says, by at most the geometric mean of their skews.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ust.formats.axes import Dimension
from ust.formats.devices import module_of
from ust.formats.storage import Storage

from ..conversions.conversion import listed

Extents = Mapping[Dimension, int]
_SAMPLE = 4096


class Skew(NamedTuple):
    """How an operand's entries lie along one index."""

    excess: float = 1.0  # how many times likelier than chance two of them share a coordinate
    span: float = math.inf  # at most about this many coordinates occur


class Sparsity(NamedTuple):
    entries: float
    skews: Mapping[Dimension, Skew]  # for each of the operand's indices


def skew_of(index: Dimension, sources: Iterable[Sparsity], all_meet: bool) -> Skew:
    """Of a result that has entries where all of its sources have, or where any has."""
    found = [each.skews[index] for each in sources if index in each.skews] or [Skew()]
    excesses, spans = zip(*found)
    return Skew(max(excesses), min(spans) if all_meet else math.inf)


def most_entries(skews: Mapping[Dimension, Skew], extents: Extents) -> float:
    return math.prod((min(extents[index], skew.span) for index, skew in skews.items()), start=1.0)


def volume(indices: Iterable[Dimension], extents: Extents) -> float:
    return math.prod((float(extents[index]) for index in indices), start=1.0)


def join_size(
    indices: Collection[Dimension],
    parts: Iterable[tuple[Sparsity, Collection[Dimension]]],
    extents: Extents,
) -> float:
    """The points of `indices` at which each operand has something, along some of its indices."""
    size = everything = volume(indices, extents)
    skews: dict[Dimension, list[float]] = {}
    for sparsity, seen in parts:
        size *= min(1.0, sparsity.entries / max(volume(seen, extents), 1))
        for index in seen if len(seen) > 1 else ():
            skews.setdefault(index, []).append(sparsity.skews[index].excess)
    for found in skews.values():
        if len(found) > 1:
            size *= math.sqrt(math.prod(sorted(found)[-2:]))
    return min(size, everything)


def skews_of(storage: Storage) -> tuple[Skew, ...]:
    """Along each dimension, from a sample, and rounded to powers of two."""
    entries = listed(storage)
    count = entries.val.size
    if count < 2:
        return (Skew(),) * len(storage.shape)
    chosen = np.random.default_rng(0).choice(count, min(count, _SAMPLE), replace=False)
    places, skews = module_of(entries.val).asarray(chosen), []
    for extent, level in zip(storage.shape, entries.indices):
        sample = np.array(level["crd"][places].tolist())
        repeats = np.unique_counts(sample).counts
        shared = float((repeats * (repeats - 1)).sum()) / (len(chosen) * (len(chosen) - 1))
        # Each coordinate that was seen once stands for as many as the sample left out.
        span = len(repeats) + int((repeats == 1).sum()) * (count / len(chosen) - 1)
        excess = math.log2(max(1.0, extent * shared))
        skews.append(Skew(2.0 ** round(excess), 2.0 ** math.ceil(math.log2(span))))
    return tuple(skews)
