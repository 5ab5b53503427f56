"""Cutting a sparse tensor into pieces of equal work."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ust.formats.dtypes import Array
from ust.formats.storage import Storage

_SAMPLES = 128  # in each round of a search
_MOST_PARENTS = 64  # beyond which a level's weights are estimated from some of its parents
_ROUND = np.arange(_SAMPLES + 1)


def even_cuts(start: int, stop: int, pieces: int, grain: int = 1) -> list[int]:
    inner = ((start + (stop - start) * n // pieces) // grain * grain for n in range(1, pieces))
    return [start, *sorted({cut for cut in inner if start < cut < stop}), stop]


def cuts(cost: Callable[[Array], Array], start: int, stop: int, pieces: int) -> list[int]:
    """Integers from `start` to `stop` between which the running total `cost` grows about equally.

    One that costs more than a piece by itself gets a piece of its own.
    """
    points = _sampled(start, stop)
    totals = cost(points)
    share = (totals[-1] - totals[0]) / pieces
    if pieces == 1 or not share:
        return [start, stop]
    while True:
        growth = totals[1:] - totals[:-1]
        after = totals.searchsorted(totals[0] + share * np.arange(1, pieces))
        rough = after[(growth[after - 1] > share / 4) & (points[after] - points[after - 1] > 1)]
        if not len(rough):
            break
        finer = (_sampled(points[n - 1], points[n]) for n in rough)
        points = np.unique(np.concatenate([points, *finer]))
        totals = cost(points)
    chosen = points[after].tolist() + points[after[growth[after - 1] > share] - 1].tolist()
    return sorted({start, stop, *chosen})


def _sampled(start: int, stop: int) -> Array:
    return np.minimum(start + _ROUND * -((start - stop) // _SAMPLES), stop)


def root_positions(storage: Storage, coordinates: Any) -> Array:
    """Where coordinates start in the root level, which is full or sorted."""
    level, view = storage.format.levels[0], storage.view(0)
    if level.full:
        return level.locate(view, 0, np.asarray(coordinates))
    stored = level.coordinate(view, slice(storage.positions(0)))
    # Searching for another type would copy all the stored coordinates into it.
    limits, wanted = np.iinfo(stored.dtype), np.asarray(coordinates)
    highest = min(limits.max, 2**63 - 1)
    found = stored.searchsorted(wanted.clip(limits.min, highest).astype(stored.dtype))
    return np.where(wanted > highest, len(stored), found)


def slots_before(storage: Storage, k: int, coordinates: Array) -> Array:
    """About how many values lie before each coordinate of level `k`."""
    format, level, total = storage.format, storage.format.levels[k], storage.val.size
    if not (format.head <= k < format.tail - level.coded and total):
        origin, size = storage.bounds[k]
        return (coordinates - origin) * (total / max(size, 1))
    depth, view = len(format.levels), storage.view(k, (0,) * format.head)
    if k == 0:
        return storage.descend(0, root_positions(storage, coordinates), depth)
    if not level.full:
        count = storage.positions(k)
        sample = np.sort(level.coordinate(view, slice(0, count, count // 1024 + 1)))
        return sample.astype(np.int64).searchsorted(coordinates) * (total / len(sample))
    count = storage.positions(k - 1)
    parents = np.arange(0, count, -(-count // _MOST_PARENTS))[:, None]
    slots = storage.descend(k, level.locate(view, parents, coordinates), depth)
    first = storage.descend(k, level.first(view, parents), depth)
    batches = total / storage.positions(depth - 1)
    return (slots - first).sum(axis=0) * (batches * count / len(parents))


def rough_cuts(guide: Storage | None, start: int, stop: int, pieces: int, module: Any) -> Array:
    """The inner edges of windows along a root, in one round: cheap enough for every call."""
    shares = module.arange(1, pieces)
    if guide is not None and not guide.format.levels[0].full and (count := guide.positions(0)):
        stored = guide.format.levels[0].coordinate(guide.view(0), shares * count // pieces)
        return module.minimum(module.maximum(stored.astype(np.int64), start), stop)
    if guide is None or guide.device is not None or not guide.format.levels[0].full:
        return start + module.minimum(shares * -((start - stop) // pieces), stop - start)
    points = _sampled(start, stop)
    totals = guide.descend(0, points - start, guide.format.tail) + (points - start)
    return points[totals.searchsorted(shares * (totals[-1] / pieces))]
