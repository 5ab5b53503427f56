"""Reading and writing tensors. The end of a file's name chooses its kind."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from scipy.sparse import coo_array, csr_array

from ..creation import asarray
from ..formats.format import TensorFormat
from ..tensor import Tensor
from .container import read_container, write_container
from .frostt import read_frostt, write_frostt
from .matrix_market import read_matrix_market, write_matrix_market
from .npz import read_npz, write_npz
from .replacement import replacing
from .streams import COMPRESSIONS, stream_over

__all__ = ["load", "read_matrix", "save"]


class _Kind(NamedTuple):
    read: Callable[[Path], Any]  # whatever `asarray` takes
    write: Callable[[BinaryIO, Tensor], None]
    # Text lists entries in any order, so it has no layout to keep. It may also be compressed.
    is_text: bool


_KINDS = {
    ".ust": _Kind(read_container, write_container, is_text=False),
    ".npz": _Kind(read_npz, write_npz, is_text=False),
    ".mtx": _Kind(read_matrix_market, write_matrix_market, is_text=True),
    ".tns": _Kind(read_frostt, write_frostt, is_text=True),
}


def load(
    path: str | os.PathLike[str], format: TensorFormat | str | None = None, dtype: Any = None
) -> Tensor:
    """The tensor in a .ust, .npz, .mtx or .tns file; the last two may end in .gz or .bz2.

    Without `format`, .ust and .npz keep the format that was saved, and text gives sorted COO.
    Bad contents raise `ValueError`, and a file that cannot be opened raises `OSError`.
    """
    path = Path(path)
    with _naming(path):
        kind = _kind_of(path)
        stored = asarray(kind.read(path))
    return asarray(stored, "coo" if format is None and kind.is_text else format, dtype)


def save(path: str | os.PathLike[str], tensor: Any) -> None:
    """Write anything that `ust.asarray` takes. If that fails, the old file is left whole.

    Only .ust keeps every format, type and tuning; `load` lists the other suffixes.
    """
    path, tensor = Path(path), asarray(tensor)
    with _naming(path):
        kind = _kind_of(path)
        with replacing(path) as file, stream_over(file, path, "wb") as stream:
            kind.write(stream, tensor)


def read_matrix(path: str | os.PathLike[str]) -> coo_array | csr_array:
    """SciPy's .npz, or under any other name a Matrix Market file, as CSR if it is, or else COO."""
    path = Path(path)
    with _naming(path):
        matrix = read_npz(path) if path.suffix.lower() == ".npz" else read_matrix_market(path)
    return csr_array(matrix) if matrix.format == "csr" else coo_array(matrix)


def _kind_of(path: Path) -> _Kind:
    for suffix, kind in _KINDS.items():
        endings = (suffix, *(suffix + packed for packed in COMPRESSIONS if kind.is_text))
        if path.name.lower().endswith(endings):
            return kind
    texts = " and ".join(suffix for suffix, kind in _KINDS.items() if kind.is_text)
    raise ValueError(
        f"the name must end in one of {', '.join(_KINDS)}; "
        f"{texts} may be followed by {' or '.join(COMPRESSIONS)}"
    )


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
