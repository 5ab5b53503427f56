"""Putting an unordered level in the order that makes the loop below it predictable."""

from dataclasses import replace

import numpy as np

from ust.formats.format import TensorFormat
from ust.formats.levels.coded import offsets
from ust.formats.storage import Storage


def by_length(storage: Storage, format: TensorFormat) -> Storage:
    """Sorted storage, with its last segments from short to long if `format` leaves them unordered.

    A processor guesses that a loop will run as long as it did last time, and a wrong guess costs as
    much as several entries.
    """
    if len(format.levels) < 2 or format.head or format.is_coded:
        return storage
    upper, lower = format.levels[-2:]
    if upper.ordered or not (upper.unique and upper.arrays == lower.arrays == ("pos", "crd")):
        return storage
    *above, parents, children = storage.indices
    owners = np.repeat(np.arange(len(parents["pos"]) - 1), np.diff(parents["pos"]))
    lengths = np.diff(children["pos"]).astype(np.int64)
    order = np.argsort(owners * (lengths.max(initial=0) + 1) + lengths, kind="stable")
    pos = offsets(lengths[order]).astype(children["pos"].dtype)
    moves = children["pos"][order].astype(np.int64) - pos[:-1].astype(np.int64)
    sources = np.repeat(moves, lengths[order]) + np.arange(len(storage.val))
    indices = (
        *above,
        {**parents, "crd": parents["crd"][order]},
        {"pos": pos, "crd": children["crd"][sources]},
    )
    return replace(storage, format=format, indices=indices, val=storage.val[sources])
