"""FROSTT's .tns files: on each line, the indices of an entry and then its value."""

import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np

from ..creation import from_levels
from ..formats.axes import MAX_EXTENT
from ..formats.dtypes import Array, narrowest_index_type
from ..formats.format import MAX_LEVELS
from ..formats.validation import whole_root
from ..tensor import Tensor
from .entry_lines import checked_coords, listed, write_entries
from .streams import open_text
from .text_table import LineError, TextTable, numbered_lines, quoted

# The format has no place for a shape, but other readers skip comments.
_SHAPE_COMMENT = re.compile(r"\s*#\s*ust\s+shape\s*:([^#]*)", re.IGNORECASE)
_EXTENT = re.compile(r"[0-9]{1,17}")
_EXACT_INTEGERS = 2**53  # in float64


def read_frostt(path: Path) -> Tensor:
    """COO in the file's order. Without our comment, each extent is the largest index."""
    with open_text(path) as file:
        ndim, shape, origin = _read_start(file)
        names = [f"mode-{d + 1} index" for d in range(ndim)]
        table = TextTable(file, 0, comment="#")
        records = _read_records(table, names, origin)
        limits = shape or [MAX_EXTENT] * ndim
        coords = checked_coords(table, records, names, limits)
    shape = shape or tuple(int(axis.max()) + 1 for axis in coords)
    index_type = narrowest_index_type(0, max(shape) + 1, at_least=32)
    crd = {k: axis.astype(index_type) for k, axis in enumerate(coords)}
    return from_levels("coo", shape, {0: whole_root(crd[0])["pos"]}, crd, records["value"].copy())


def write_frostt(file: BinaryIO, tensor: Tensor) -> None:
    if not tensor.ndim or tensor.dtype.kind == "c":
        raise ValueError(
            "a .tns file holds real values in at least one dimension, but the tensor has "
            f"shape {tensor.shape} and type {tensor.dtype}; save it as .ust"
        )
    file.write(f"# ust shape: {' '.join(map(str, tensor.shape))}\n".encode())
    write_entries(file, listed(tensor))


def _read_start(file: TextIO) -> tuple[int, tuple[int, ...] | None, int]:
    """The number of dimensions, the shape if it is given, and the line that tells them."""
    for line, text in numbered_lines(file):
        comment = _SHAPE_COMMENT.match(text)
        words = (comment[1] if comment else text.partition("#")[0]).split()
        if comment:
            if not 1 <= len(words) <= MAX_LEVELS or not all(
                _EXTENT.fullmatch(word) and int(word) <= MAX_EXTENT for word in words
            ):
                raise LineError(
                    line,
                    f"expected 1 to {MAX_LEVELS} extents from 0 to 2**56, but found {quoted(text)}",
                )
            return len(words), tuple(map(int, words)), line
        if words:
            if not 1 <= len(words) - 1 <= MAX_LEVELS:
                raise LineError(
                    line,
                    f"expected 1 to {MAX_LEVELS} indices and a value, with spaces or tabs between "
                    f"them and no header, but found {quoted(text)}",
                )
            return len(words) - 1, None, line
    raise LineError(1, "the file has no entries, and no comment such as '# ust shape: 2 3 4'")


def _read_records(table: TextTable, names: list[str], origin: int) -> Array:
    indices = dict.fromkeys(names, np.int64)
    try:
        records = table.read({**indices, "value": np.float64})
    except LineError as error:
        if error.line == origin:
            raise
        raise LineError(
            error.line, f"{error.cause} (line {origin} sets the number of indices)"
        ) from None
    if (np.abs(records["value"]) >= _EXACT_INTEGERS).any():
        # If they are all integers, float64 may have rounded them.
        for kind in (np.int64, np.uint64):
            with suppress(LineError):
                return table.read({**indices, "value": kind})
    return records
