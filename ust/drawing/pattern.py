"""Where a tensor's entries lie. They are counted in bins, so the cost never follows the shape."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, LogNorm
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from ..formats.dtypes import Array
from ..tensor import Tensor
from .style import DARK, GREY, PALE, labels

DIMENSIONS = (1, 2, 3)
# It starts well away from white, so that a bin with one entry still shows.
_COUNTS = LinearSegmentedColormap.from_list("counts", ["#6fa8dc", DARK, "#4a1a63", "#e0452b"])
_PIXELS_A_BIN = 2  # with fewer, resampling could lose a lone entry
_FEW_ENTRIES = 300  # get larger bins, or they would pass for specks
_BINS_IN_SPACE = 24
_MOST_RULED = 40  # cells along a side
_FLATTEST = 1 / 4
_PANELS = [(0.08, 0.57), (0.58, 0.57), (0.08, 0.07)]  # the lower left corner of each projection


class _Dimension(NamedTuple):
    name: str
    extent: int
    coordinates: Array


class _Bins(NamedTuple):
    counts: Array
    widths: tuple[int, ...]


class PatternPicture:
    def __init__(self, tensor: Tensor) -> None:
        if tensor.ndim not in DIMENSIONS:
            raise ValueError(
                f"a pattern is drawn for 1 to 3 dimensions, but the shape is {tensor.shape}; "
                'kind="storage" draws a small tensor of any shape'
            )
        entries = tensor.to("cpu").convert("coo")
        names = tensor.parts[0].format.names
        self._values = entries.val
        self._dimensions = [
            _Dimension(str(names[d]), extent, entries.crd(d))
            for d, extent in enumerate(tensor.shape)
        ]
        shape = " \N{MULTIPLICATION SIGN} ".join(f"{extent:,}" for extent in tensor.shape)
        shape = f"length {shape}" if tensor.ndim == 1 else shape
        count = f"{entries.nse:,} {'entry' if entries.nse == 1 else 'entries'}"
        self._title = (", " if len(shape) < 40 else ",\n").join([shape, count])
        if tensor.ndim == 1:  # a matrix with one row
            self._dimensions.insert(0, _Dimension("", 1, np.zeros(entries.nse, np.uint8)))

    @property
    def inches(self) -> tuple[float, float]:
        if len(self._dimensions) == 3:
            return 8.4, 7.2
        return 6.8, 1.0 + 4.2 * min(1.0, _aspect(*self._dimensions))

    def paint(self, ax: Axes) -> None:
        ax.set_title(self._title, fontsize="medium")
        if len(self._dimensions) == 2:
            self._paint_matrix(ax)
        elif ax.name == "3d":
            _paint_space(ax, self._dimensions)
        else:
            self._paint_views(ax)

    def _paint_matrix(self, ax: Axes) -> None:
        rows, columns = self._dimensions
        ax.set_box_aspect(_aspect(rows, columns))
        bins = _bins_for(rows, columns, *_pixels(ax, rows, columns))
        if max(bins.widths) > 1:
            colours = _colours([bins])
            _paint_plane(ax, rows, columns, bins, cmap=colours.cmap, norm=colours.norm)
            size = " \N{MULTIPLICATION SIGN} ".join(
                _short(width) for width, each in zip(bins.widths, self._dimensions) if each.name
            )
            _add_scale(ax, colours, f"entries in a\nbin of {size}")
            return
        # Each cell is one place, so it can tell a stored zero from another value.
        nonzero = self._values != 0
        bins.counts[rows.coordinates, columns.coordinates] += nonzero
        _paint_plane(ax, rows, columns, bins, cmap=ListedColormap([PALE, DARK]), vmin=1, vmax=2)
        if max(rows.extent, columns.extent) <= _MOST_RULED:
            self._write_values(ax, nonzero)

    def _write_values(self, ax: Axes, nonzero: Array) -> None:
        rows, columns = self._dimensions
        texts = labels(self._values)
        width, height = (72 * pixels / ax.figure.dpi for pixels in _pixels(ax, rows, columns))
        longest = max(map(len, texts), default=1)
        cell_width, cell_height = width / max(1, columns.extent), height / max(1, rows.extent)
        points = min(12, 1.15 * cell_width / longest, 0.6 * cell_height)
        if points < 6:  # too small to read
            return
        for row, column, text, dark in zip(rows.coordinates, columns.coordinates, texts, nonzero):
            colour = "white" if dark else DARK
            ax.text(column, row, text, ha="center", va="center", size=points, color=colour)

    def _paint_views(self, ax: Axes) -> None:
        """Points in space hide one another, so the view along each axis is shown as well."""
        ax.set_axis_off()
        pairs = list(itertools.combinations(self._dimensions, 2))
        panels = [ax.inset_axes((*corner, 0.39, 0.39)) for corner in _PANELS]
        binned = [_bins_for(*pair, *panels[0].get_window_extent().size) for pair in pairs]
        colours = _colours(binned)
        for panel, pair, bins in zip(panels, pairs, binned):
            _paint_plane(panel, *pair, bins, cmap=colours.cmap, norm=colours.norm)
        _add_scale(ax, colours, "entries in a bin, summed over the hidden dimension")
        _paint_space(ax.inset_axes((0.49, 0.02, 0.48, 0.5), projection="3d"), self._dimensions)


def _binned(dimensions: Sequence[_Dimension], most: Sequence[int]) -> _Bins:
    # In integers throughout: a float64 cannot tell large coordinates apart.
    widths = tuple(max(1, -(-each.extent // limit)) for each, limit in zip(dimensions, most))
    shape = [max(1, -(-each.extent // width)) for each, width in zip(dimensions, widths)]
    places = [each.coordinates.astype(np.int64) // width for each, width in zip(dimensions, widths)]
    counts = np.bincount(np.ravel_multi_index(places, shape), minlength=math.prod(shape))
    return _Bins(counts.reshape(shape), widths)


def _aspect(rows: _Dimension, columns: _Dimension) -> float:
    """Height over width: true to the shape, unless that leaves only a sliver."""
    if not rows.name:
        return 1 / 10
    return min(max(max(1, rows.extent) / max(1, columns.extent), _FLATTEST), 1 / _FLATTEST)


def _pixels(ax: Axes, rows: _Dimension, columns: _Dimension) -> tuple[float, float]:
    room, aspect = ax.get_window_extent(), _aspect(rows, columns)
    width = min(room.width, room.height / aspect)
    return width, width * aspect


def _bins_for(rows: _Dimension, columns: _Dimension, width: float, height: float) -> _Bins:
    fits = max(rows.extent / height, columns.extent / width) <= 1 / _PIXELS_A_BIN
    pixels = _PIXELS_A_BIN * (1 if fits or len(rows.coordinates) >= _FEW_ENTRIES else 3)
    return _binned([rows, columns], [max(1, int(side / pixels)) for side in (height, width)])


def _colours(binned: Sequence[_Bins]) -> ScalarMappable:
    return ScalarMappable(LogNorm(1, max(2, *(bins.counts.max() for bins in binned))), _COUNTS)


def _paint_plane(
    ax: Axes, rows: _Dimension, columns: _Dimension, bins: _Bins, **colouring: Any
) -> None:
    bottom, right = (count * width - 0.5 for count, width in zip(bins.counts.shape, bins.widths))
    ax.imshow(
        np.ma.masked_equal(bins.counts, 0),
        extent=(-0.5, right, bottom, -0.5),
        origin="upper",
        aspect="auto",
        interpolation="nearest",
        zorder=3,  # over the frame, which would hide the outermost bins
        **colouring,
    )
    # The last bin may run past the edge. Clipped to a sliver, it could vanish.
    ax.set(xlim=(-0.5, right), ylim=(bottom, -0.5))
    ax.yaxis.label.set(rotation=0, ha="right", va="center")
    ax.grid(visible=False)
    ax.spines[:].set_color(GREY)
    ax.spines[:].set_position(("outward", 1))
    aspect = ax.get_box_aspect() or 1
    _mark(ax.xaxis, columns, ticks=6 if aspect < 2 else 2)
    _mark(ax.yaxis, rows, ticks=6 if aspect > 1 / 2 else 3)
    if max(rows.extent, columns.extent) <= _MOST_RULED:
        for rule, along, across in ((ax.hlines, rows, columns), (ax.vlines, columns, rows)):
            rule(np.arange(1, along.extent) - 0.5, *_limits(across), "#e4e7ea", lw=0.8, zorder=3)


def _paint_space(ax: Any, dimensions: Sequence[_Dimension]) -> None:
    bins = _binned(dimensions, [_BINS_IN_SPACE] * 3)
    places = np.nonzero(bins.counts)
    weights = bins.counts[places] / max(1, bins.counts.max())
    first, second, third = (place * float(w) + (w - 1) / 2 for place, w in zip(places, bins.widths))
    largest = min(60, 500 / max(bins.counts.shape))
    sizes = largest * np.maximum(weights, 0.08)
    ax.scatter(third, second, first, s=sizes, color=DARK, linewidths=0)
    # The first dimension runs downward, as it does in the flat views.
    ax.set(xlim=_limits(dimensions[2]), ylim=_limits(dimensions[1]))
    ax.set(zlim=_limits(dimensions[0])[::-1])
    for axis, dimension in zip((ax.zaxis, ax.yaxis, ax.xaxis), dimensions):
        _mark(axis, dimension, ticks=3)
    ax.tick_params(pad=1)
    ax.set_facecolor("none")
    ax.set_box_aspect((1, 1, 1), zoom=0.88)


def _limits(dimension: _Dimension) -> tuple[float, float]:
    return -0.5, max(1, dimension.extent) - 0.5


def _mark(axis: Any, dimension: _Dimension, ticks: int) -> None:
    axis.set_label_text(dimension.name, parse_math=False)
    axis.set_tick_params(labelsize="small")
    axis.set_major_formatter(lambda value, _: _short(value))
    locator = MaxNLocator(ticks, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
    axis.set_major_locator(locator if dimension.name and dimension.extent else NullLocator())


def _add_scale(ax: Axes, colours: ScalarMappable, label: str) -> None:
    # An inset follows the picture's own height, and takes no room from the user's other axes.
    width = 0.03 * max(1, ax.get_box_aspect() or 1)
    bar = ax.figure.colorbar(colours, cax=ax.inset_axes((1 + width, 0, width, 1)))
    bar.set_label(label, size="small")
    steps = (1, 2, 5) if colours.get_clim()[1] < 200 else (1,)
    bar.set_ticks(LogLocator(subs=steps))
    bar.ax.yaxis.set_major_formatter(lambda value, _: _short(value))
    bar.ax.tick_params(labelsize="small")
    bar.minorticks_off()


def _short(number: float) -> str:
    return f"{number:.0f}" if number < 10_000 else EngFormatter(sep="")(float(f"{number:.3g}"))
