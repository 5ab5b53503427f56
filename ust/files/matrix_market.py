"""Matrix Market files. A file is read as written or refused: nothing is guessed or dropped."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np
from scipy.sparse import coo_array

from ..formats.dtypes import Array, narrowest_index_type
from ..tensor import Tensor
from .entry_lines import checked_coords, listed, write_entries
from .streams import open_text
from .text_table import LineError, TextTable, numbered_lines, quoted

_BANNER = re.compile(r"%+\s*matrixmarket\s(.*)", re.IGNORECASE)
_EXAMPLE = "%%MatrixMarket matrix coordinate real general"
_SIZE = re.compile(r"\+?[0-9]{1,19}")
_LARGEST = np.iinfo(np.int64).max

_INDEX_NAMES = {"matrix": ("row", "column"), "vector": ("index",)}
_VALUE_COLUMNS: dict[str, dict[str, type[np.number]]] = {
    "real": {"value": np.float64},
    "double": {"value": np.float64},
    "integer": {"value": np.int64},
    "unsigned-integer": {"value": np.uint64},
    "complex": {"real part": np.float64, "imaginary part": np.float64},
    "pattern": {},
}
# What an entry becomes on the other side of the diagonal.
_REFLECTIONS: dict[str, Callable[[Array], Array]] = {
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conjugate,
}
_BANNER_WORDS = {
    "object": tuple(_INDEX_NAMES),
    "layout": ("coordinate", "array"),
    "field": tuple(_VALUE_COLUMNS),
    "symmetry": ("general", *_REFLECTIONS),
}


@dataclass(frozen=True)
class _Header:
    index_names: tuple[str, ...]
    is_array: bool
    field: str
    symmetry: str
    shape: tuple[int, ...]
    count: int
    size_line: int


def read_matrix_market(path: Path) -> coo_array:
    """Coordinate files keep their order, duplicates and zeros; array files drop their zeros."""
    with open_text(path) as file:
        return _read(file)


def write_matrix_market(file: BinaryIO, tensor: Tensor) -> None:
    """Always as general coordinates, the one form that holds every pattern and stored zero."""
    kinds = {len(names): kind for kind, names in _INDEX_NAMES.items()}
    if tensor.ndim not in kinds:
        raise ValueError(
            f"Matrix Market holds a matrix or a vector, not shape {tensor.shape}; "
            "save it as .ust or .tns"
        )
    entries = listed(tensor)
    banner = f"%%MatrixMarket {kinds[tensor.ndim]} coordinate {_field_of(entries.val)} general"
    sizes = " ".join(map(str, (*entries.shape, entries.nse)))
    file.write(f"{banner}\n{sizes}\n".encode())
    write_entries(file, entries)


def _field_of(values: Array) -> str:
    if values.dtype.kind in "biu":
        # Few readers know the unsigned field, so it is only for values that need it.
        return "unsigned-integer" if int(values.max(initial=0)) > _LARGEST else "integer"
    return "complex" if values.dtype.kind == "c" else "real"


def _read(file: TextIO) -> coo_array:
    header = _read_header(file)
    table = TextTable(file, header.size_line, comment="%")
    records = _read_records(header, table)
    _check_count(header, table, len(records))
    values = _values(header, records)
    if header.is_array:
        coords = _array_coords(header)
    else:
        coords = checked_coords(table, records, header.index_names, header.shape)
    if header.symmetry != "general":
        _check_reflectable(header, table, coords, values)
        _check_one_triangle(header, table, coords)
        coords, values = _reflect(header, coords, values)
    index_type = narrowest_index_type(0, max(header.shape) + 1, at_least=32)
    kept = values != 0 if header.is_array else slice(None)
    coords = tuple(axis[kept].astype(index_type) for axis in coords)
    return coo_array((values[kept], coords), shape=header.shape)


def _read_header(file: TextIO) -> _Header:
    lines = ((line, text.strip()) for line, text in numbered_lines(file) if text.strip())
    banner_line, (kind, layout, field, symmetry) = _read_banner(lines)
    line, text = next((item for item in lines if not item[1].startswith("%")), (0, ""))
    if not text:
        raise LineError(banner_line, "the file ends with no size line after this banner")

    index_names, is_array = _INDEX_NAMES[kind], layout == "array"
    names = ["rows", "columns"] if kind == "matrix" else ["length"]
    sizes = _sizes(line, text, names if is_array else [*names, "entries"])
    shape = sizes[: len(names)]
    if symmetry != "general" and shape[0] != shape[1]:
        raise LineError(line, f"a {symmetry} matrix must be square, not {shape[0]} x {shape[1]}")
    count = _array_count(shape, symmetry) if is_array else sizes[-1]
    return _Header(index_names, is_array, field, symmetry, shape, count, line)


def _read_banner(lines: Iterator[tuple[int, str]]) -> tuple[int, list[str]]:
    candidates = (item for item in lines if _BANNER.match(item[1]) or item[1][0] != "%")
    line, text = next(candidates, (1, ""))
    banner = _BANNER.match(text)
    words = banner[1].lower().split() if banner else []
    if len(words) != len(_BANNER_WORDS):
        found = quoted(text) if text else "none"
        raise LineError(
            line, f"expected a banner such as {_EXAMPLE!r} in ASCII or UTF-8, but found {found}"
        )
    for word, (role, choices) in zip(words, _BANNER_WORDS.items()):
        if word not in choices:
            raise LineError(line, f"the {role} {quoted(word)} is not one of {', '.join(choices)}")
    kind, layout, field, symmetry = words
    if field == "pattern" and (layout == "array" or symmetry == "skew-symmetric"):
        raise LineError(line, "a pattern has no values, so it cannot be an array or skew-symmetric")
    if kind == "vector" and symmetry != "general":
        raise LineError(line, f"a vector cannot be {symmetry}")
    return line, words


def _sizes(line: int, text: str, names: list[str]) -> tuple[int, ...]:
    words = text.partition("%")[0].split()
    if len(words) != len(names) or not all(
        _SIZE.fullmatch(word) and int(word) <= _LARGEST for word in words
    ):
        layout = " ".join(f"<{name}>" for name in names)
        raise LineError(
            line, f"expected the sizes {layout} as integers below 2**63, but found {quoted(text)}"
        )
    return tuple(map(int, words))


def _array_count(shape: tuple[int, ...], symmetry: str) -> int:
    if symmetry == "general":
        return math.prod(shape)
    return shape[0] * (shape[0] + (-1 if symmetry == "skew-symmetric" else 1)) // 2


def _read_records(header: _Header, table: TextTable) -> Array:
    indices = dict.fromkeys(() if header.is_array else header.index_names, np.int64)
    # GraphBLAS writes unsigned 64-bit values under the plain name.
    fields = ["integer", "unsigned-integer"] if header.field == "integer" else [header.field]
    errors = []
    for field in fields:
        try:
            return table.read({**indices, **_VALUE_COLUMNS[field]}, min(header.count + 1, _LARGEST))
        except LineError as error:
            errors.append(error)
    furthest = max(errors, key=lambda error: error.line)
    raise LineError(furthest.line, f"{furthest.cause} (the banner's field is {header.field})")


def _check_count(header: _Header, table: TextTable, found: int) -> None:
    if found < header.count:
        raise LineError(
            header.size_line,
            f"the sizes call for {header.count} entries, but the file ends after {found}",
        )
    if found > header.count:
        raise LineError(
            table.line_of(header.count),
            f"one entry too many: line {header.size_line} calls for {header.count}",
        )


def _values(header: _Header, records: Array) -> Array:
    if header.field == "pattern":
        return np.ones(len(records))
    if header.field == "complex":
        # Multiplying by 1j would turn an infinite part into NaN.
        parts = np.column_stack([records[name] for name in _VALUE_COLUMNS["complex"]])
        return parts.view(np.complex128).ravel()
    return records["value"].copy()


def _array_coords(header: _Header) -> tuple[Array, ...]:
    """Arrays list their values column by column, and only the lower triangle if symmetric."""
    if header.count == 0:
        return tuple(np.empty(0, np.int64) for _ in header.shape)
    if header.symmetry == "general":
        return np.unravel_index(np.arange(header.count), header.shape, order="F")
    return np.triu_indices(header.shape[0], int(header.symmetry == "skew-symmetric"))[::-1]


def _check_reflectable(
    header: _Header, table: TextTable, coords: tuple[Array, ...], values: Array
) -> None:
    on_diagonal = coords[0] == coords[1]
    faults = {}
    if header.symmetry == "hermitian":
        faults["is on the diagonal, so it must be real"] = on_diagonal & (values.imag != 0)
    if header.symmetry == "skew-symmetric":
        faults["is on the diagonal, so it must be zero"] = on_diagonal & (values != 0)
        if values.dtype.kind in "iu":
            faults[f"has no negative in {values.dtype}"] = (
                values != 0 if values.dtype.kind == "u" else values < -_LARGEST
            )
    for cause, faulty in faults.items():
        if faulty.any():
            entry = int(faulty.argmax())
            raise LineError(
                table.line_of(entry),
                f"the matrix is declared {header.symmetry}, and the value {values[entry]} {cause}",
            )


def _check_one_triangle(header: _Header, table: TextTable, coords: tuple[Array, ...]) -> None:
    """Either side of the diagonal will do for an entry, but both would double it."""
    rows, columns = coords
    upper = rows < columns
    if not upper.any():
        return
    low, high = np.minimum(rows, columns), np.maximum(rows, columns)
    order = np.lexsort((low, high))
    same_place = (np.diff(low[order]) == 0) & (np.diff(high[order]) == 0)
    clashes = np.flatnonzero(same_place & np.diff(upper[order]))
    if len(clashes):
        clash = clashes[order[clashes + 1].argmin()]
        first, second = map(int, order[clash : clash + 2])
        raise LineError(
            table.line_of(second),
            f"entry ({rows[second] + 1}, {columns[second] + 1}) mirrors the one on line "
            f"{table.line_of(first)}, but a {header.symmetry} file lists one triangle; "
            "if it lists the whole matrix, write general in the banner",
        )


def _reflect(
    header: _Header, coords: tuple[Array, ...], values: Array
) -> tuple[tuple[Array, ...], Array]:
    rows, columns = coords
    off_diagonal = rows != columns
    reflected = _REFLECTIONS[header.symmetry](values[off_diagonal])
    return (
        (np.append(rows, columns[off_diagonal]), np.append(columns, rows[off_diagonal])),
        np.append(values, reflected),
    )
