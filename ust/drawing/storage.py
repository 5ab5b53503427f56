"""How a small tensor is stored: its arrays level by level, with parents joined to children."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Polygon, Rectangle

from ..formats.dtypes import Array
from ..formats.storage import Storage
from ..tensor import Tensor
from .style import DARK, GREY, PALE, labels

MOST_CELLS = 64  # in a row
MOST_ROWS = 48

# Lengths are in the height of a cell.
_INCHES = 0.3
_POINTS = 9.5
_LETTER = 0.29
_FAN_HEIGHT = 1.3
_LEVEL_GAP = 0.3

_STORED = {"facecolor": PALE, "edgecolor": DARK}
_IMPLIED = {"facecolor": "white", "edgecolor": GREY, "linestyle": ":"}
_VALUES = {"facecolor": "#fde9c4", "edgecolor": "#b57612"}


@dataclass(frozen=True)
class _Row:
    name: str
    cells: list[str]
    style: dict[str, str]
    heading: str = ""
    # Where each parent's children start among the cells, and where the last ones end.
    starts: Array | None = None

    @property
    def headroom(self) -> float:
        return _FAN_HEIGHT if self.starts is not None else _LEVEL_GAP * bool(self.heading)


class StoragePicture:
    def __init__(self, tensor: Tensor) -> None:
        parts = tensor.parts
        for part in parts:
            _require_small(max(array.size for array in part._current().storage.arrays))
        self._rows: list[_Row] = []
        for number, part in enumerate(parts, 1):
            storage = part.to("cpu")._current().storage
            if len(parts) > 1:
                self._rows.append(_Row("", [], {}, f"part {number} of {len(parts)}"))
            self._rows += _rows_of(storage)
        if len(self._rows) > MOST_ROWS:
            raise _too_large(f"{MOST_ROWS} rows, but this tensor needs {len(self._rows)}")
        self._title = f"shape {tensor.shape}, {tensor.dtype}"
        letters = max((len(cell) for row in self._rows for cell in row.cells), default=1)
        self._cell = max(1.15, _LETTER * letters + 0.3)
        self._span = max(7, self._cell * max(len(row.cells) for row in self._rows))
        self._margin = _LETTER * max(len(row.heading) for row in self._rows) + 0.5
        self._margin += _LETTER * max(len(row.name) for row in self._rows) + 0.5
        self._width = self._margin + self._span + 0.2
        self._height = sum(row.headroom + 1 for row in self._rows) + 0.2

    @property
    def inches(self) -> tuple[float, float]:
        return _INCHES * self._width + 0.1, _INCHES * self._height + 0.4

    def paint(self, ax: Axes) -> None:
        ax.set_axis_off()
        ax.set_title(self._title, fontsize="medium")
        left = -self._span / 2 - self._margin
        ax.set(xlim=(left, left + self._width), ylim=(self._height, 0))
        ax.set_box_aspect(self._height / self._width)
        room = ax.get_window_extent()
        unit = min(room.width / self._width, room.height / self._height) / ax.figure.dpi
        points = _POINTS * min(1.3, 1.1 * unit / _INCHES)

        def write(x: float, y: float, text: str, align: str = "center", **style: str) -> None:
            ax.text(x, y + 0.52, text, style, ha=align, va="center", size=points, parse_math=False)

        top = 0.0
        for row in self._rows:
            if row.heading and top:
                ax.hlines(top + _LEVEL_GAP / 2, left, -self._span / 2 - 0.3, "#d5d9dd", lw=0.8)
            top += row.headroom
            write(left, top, row.heading, "left", color="black" if row.style else DARK)
            write(-self._span / 2 - 0.3, top, row.name, "right", color=DARK, family="monospace")
            if row.starts is not None:
                self._paint_fans(ax, row.starts, top)
            for edge, cell in zip(self._edges(len(row.cells)), row.cells):
                box = Rectangle((edge, top), self._cell, 1, linewidth=0.8)
                box.update(row.style)
                ax.add_patch(box)
                colour = GREY if row.style is _IMPLIED else "black"
                write(edge + self._cell / 2, top, cell, color=colour)
            top += 1

    def _edges(self, count: int) -> Array:
        # Rows are centred, so the n + 1 cells of `pos` fall on the edges of its n parents.
        return (np.arange(count + 1) - count / 2) * self._cell

    def _paint_fans(self, ax: Axes, starts: Array, bottom: float) -> None:
        above, below = self._edges(len(starts) - 1), self._edges(starts[-1])[starts]
        top = bottom - _FAN_HEIGHT
        for parent in np.flatnonzero(np.diff(starts)):
            corners = [(above[parent], top), (above[parent + 1], top)]
            corners += [(below[parent + 1], bottom), (below[parent], bottom)]
            shade = "#e3e7ec" if parent % 2 else "#f4f6f8"
            ax.add_patch(Polygon(corners, facecolor=shade, edgecolor=GREY, linewidth=0.5))


def _rows_of(storage: Storage) -> Iterator[_Row]:
    format = storage.format
    # Positions start again in each batch, so they make no single tree.
    parents = None if format.head else 1
    for k, (axis, level) in enumerate(zip(format.axes_over(format.names), format.levels)):
        rows = [row for item in storage.indices[k].items() for row in _array_rows(*item, _STORED)]
        starts = None if parents is None else _starts(storage, k, parents)
        parents = None if starts is None else int(starts[-1])
        if starts is not None:
            count = int(starts[-1])
            own = next((row for row in rows if (row.name, len(row.cells)) == ("crd", count)), None)
            positions = own or _implied_row(storage, k, count)
            rows = [row for row in rows if row is not own]
            # The root has no parent to be joined to, and an only child sits beneath its own.
            rows.append(replace(positions, starts=starts if k and level.branches else None))
        first, *rest = rows or [_Row("", [], _IMPLIED)]
        yield from (replace(first, heading=f"{k}   {axis}: {level}"), *rest)
    batches = storage.val.shape[: format.head]
    flat = storage.val.reshape(*batches, int(np.prod(storage.val.shape[format.head :])))
    first, *rest = _array_rows("val", flat, _VALUES)
    yield from (replace(first, heading="values"), *rest)


def _array_rows(name: str, array: Array, style: dict[str, str]) -> list[_Row]:
    if array.ndim < 2 or not array.size:
        return [_Row(name, labels(array), style)]
    batches = np.ndindex(array.shape[:-1])
    return [_Row(f"{name}{list(batch)}", labels(array[batch]), style) for batch in batches]


def _starts(storage: Storage, k: int, parents: int) -> Array | None:
    """Where each parent's children start, if they follow one another and are few enough."""
    level, count = storage.format.levels[k], storage.positions(k)
    if level.interleaves or count > MOST_CELLS:
        return None
    starts = level.first(storage.view(k), np.arange(parents + 1)).astype(np.int64)
    return starts if starts[-1] == count else None  # a coded level may only estimate them


def _implied_row(storage: Storage, k: int, count: int) -> _Row:
    """Positions that no array lists. Only a full level's coordinates follow from them alone."""
    if not (storage.format.levels[k].full and count):
        return _Row("", [""] * count, _IMPLIED)
    origin, size = storage.bounds[k]
    return _Row("", labels(origin + np.arange(count) % size), _IMPLIED)


def _require_small(longest: int) -> None:
    if longest > MOST_CELLS:
        raise _too_large(f"arrays of {MOST_CELLS} elements, but this tensor has one of {longest:,}")


def _too_large(cause: str) -> ValueError:
    return ValueError(
        f'a picture of storage has room for {cause}; draw a smaller one, or use kind="pattern"'
    )
