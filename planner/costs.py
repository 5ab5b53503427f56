"""What a product would cost in a format, from a sample of the pattern and without building it.

The figures are nanoseconds on one core of a recent x86 processor. They only rank candidates for
timing, so it is their ratios that matter.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ust.formats.axes import Dimension, volume
from ust.formats.dtypes import Array, DType
from ust.formats.format import TensorFormat, as_format
from ust.formats.storage import Storage, level_sizes
from ust.formats.validation import whole_root

from .conversions import splitting
from .conversions.conversion import convert

_BANDS, _BAND_ENTRIES = 4, 6_000
_BAND_GRAIN = 48  # rows: a multiple of every usual block's height
_MOST_FILL = 16  # slots for each entry, beyond which a format is not worth a closer look
_L1, _L2, _L3 = 2**15, 2**20, 2**25

_GATHER, _DECODE, _SLOT, _SEGMENT = 0.22, 0.12, 0.07, 1.0  # against a vector
_NEAR_LOAD, _FAR_LOAD, _MULTIPLY, _REVISIT = 0.2, 0.34, 0.12, 0.7  # for each vector of a dense row


class Counts(NamedTuple):
    """What one format holds."""

    segments: float  # parents of the last sparse level
    positions: float  # in that level
    slots: float
    nbytes: float


class Sample:
    """A few bands of whole rows, each as a sorted COO tensor."""

    def __init__(self, coordinates: Sequence[Array], shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype, rows = shape, dtype, coordinates[0]
        self.bands: list[Storage] = []
        count = min(_BANDS, len(rows) // _BAND_ENTRIES + 1)
        for start in range(0, len(rows), max(1, -(-len(rows) // count))):
            top = int(rows[start]) // _BAND_GRAIN * _BAND_GRAIN
            last = int(rows[min(start + _BAND_ENTRIES, len(rows)) - 1])
            bottom = min(last - last % _BAND_GRAIN + _BAND_GRAIN, shape[0])
            first, stop = rows.searchsorted(np.array([top, bottom], rows.dtype)).tolist()
            columns = [column[first:stop].astype(np.int64) for column in coordinates]
            indices = (whole_root(columns[0] - top), *({"crd": column} for column in columns[1:]))
            band = (bottom - top, *shape[1:])
            self.bands.append(
                Storage(as_format("coo", len(shape)), band, indices, np.ones(stop - first, dtype))
            )
        self.scale = len(rows) / max(sum(band.val.size for band in self.bands), 1)

    def counts(self, format: TensorFormat) -> list[Counts]:
        """For each part of a format. Raises ValueError if it cannot hold the pattern."""
        totals = np.zeros((len(format.parts), len(Counts._fields)))
        for band in self.bands:
            totals += [
                _counts(each, part)
                for each, part in zip(splitting.split(band, format), format.parts)
            ]
        return [Counts(*(row * self.scale)) for row in totals]


def _counts(band: Storage, format: TensorFormat) -> Counts:
    plain, itemsize = format.plain, band.val.itemsize
    positions, nbytes = [1], 0
    for k, (level, size) in enumerate(zip(plain.levels, level_sizes(plain, band.shape))):
        deciding = plain.axes[: plain.run(k).stop]
        positions.append(
            positions[-1] * size if level.full else len(splitting.groups(band, deciding)[1])
        )
        for name, length in level.lengths(positions[-2], positions[-1]).items():
            nbytes += (
                length * level.widths.get(name, 8 if name == "crd" and size <= 256 else 32) // 8
            )
    segments = positions[plain.run(plain.tail - 1).start] if plain.is_sparse else 1
    counts = Counts(
        segments, positions[plain.tail], positions[-1], nbytes + positions[-1] * itemsize
    )
    if not format.is_coded or max(positions) > _MOST_FILL * band.val.size + band.shape[0]:
        return counts
    coded = convert(band, format, band.val.dtype)  # only its own code knows a coded level's size
    slots = coded.val.size
    return Counts(
        segments,
        coded.positions(format.tail - 1),
        slots,
        sum(array.nbytes for array in coded.arrays),
    )


def nanoseconds(
    sample: Sample, format: TensorFormat, columns: int, tile: int
) -> tuple[float, float]:
    """The time of a product with so many columns, in tiles of so many vectors; and the bytes."""
    time, nbytes = 0.0, 0.0
    for part, counts in zip(format.parts, sample.counts(format)):
        if columns == 1:
            time += _against_vector(part, counts, sample.shape)
        else:
            time += _against_matrix(part, counts, sample, columns, tile)
        nbytes += counts.nbytes
    bandwidth = 25 if nbytes > _L3 else 55 if nbytes > _L2 else math.inf
    return max(time, nbytes / bandwidth), nbytes


def _revisits(format: TensorFormat) -> bool:
    """Whether the root runs along the dimension that is summed over."""
    return format.dimensions[-1] in format.axes[0].dimensions


def _against_vector(format: TensorFormat, counts: Counts, shape: tuple[int, ...]) -> float:
    last = format.levels[-1]
    if last.full:
        return counts.slots * _SLOT + counts.positions * _GATHER + counts.segments * _SEGMENT
    if last.interleaves:
        return counts.positions * _GATHER + counts.segments * _SEGMENT / 4
    if last.consecutive:
        walked = counts.slots if last.fills else counts.segments * level_sizes(format, shape)[-1]
        return walked * _SLOT + counts.segments * _SEGMENT
    segment = _SEGMENT * (2 if _revisits(format) else 1)
    return counts.positions * (_GATHER + _DECODE * last.coded) + counts.segments * segment


def _against_matrix(
    format: TensorFormat, counts: Counts, sample: Sample, columns: int, tile: int
) -> float:
    row, summed = columns * sample.dtype.itemsize, format.dimensions[-1]
    extents: dict[Dimension, int] = dict(zip(format.dimensions, sample.shape))
    # A block's rows share each load of the dense operand.
    shared = volume(
        [axis for axis in format.axes[format.tail :] if summed not in axis.dimensions], extents
    )
    in_play = volume([axis for axis in format.axes[1:] if axis.dimensions == {summed}], extents)
    load = _NEAR_LOAD if in_play * min(row, 64 * tile) <= _L1 else _FAR_LOAD
    each = max(_MULTIPLY, load / (shared if len(format.axes[0].dimensions) == 1 else 1))
    vectors = -(-row // 64)
    return vectors * (counts.slots * each + counts.segments * _REVISIT * _revisits(format))
