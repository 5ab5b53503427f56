"""The files that `scipy.sparse.save_npz` writes."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy
from scipy.sparse import load_npz, save_npz

from ..formats.dtypes import value_type
from ..tensor import Tensor
from .archive import check_array, open_archive, reporting_damage, require_zip


def read_npz(path: Path) -> Any:
    """A SciPy array or matrix in the layout that was saved. Nothing is unpickled."""
    with path.open("rb") as file:
        require_zip(file, ".npz")
        with reporting_damage("not a sparse matrix as scipy.sparse.save_npz writes it"):
            with open_archive(file) as archive:
                for member in archive.infolist():
                    check_array(archive, member)
            file.seek(0)
            matrix = load_npz(file)
            value_type(matrix.dtype)
            if hasattr(matrix, "indptr"):
                # SciPy's conversions follow these arrays unchecked, and its own full check
                # passes over a matrix that claims to be empty.
                matrix.check_format(full_check=True)
                if np.any(matrix.indptr[1:] < matrix.indptr[:-1]):
                    raise ValueError("indptr must not decrease")
    return matrix


def write_npz(file: BinaryIO, tensor: Tensor) -> None:
    if not tensor.ndim:
        raise ValueError("SciPy has no sparse array without dimensions; save it as .ust")
    if tensor.ndim != 2 and np.lib.NumpyVersion(scipy.__version__) < "1.17.0":
        # It would write a file that nothing can read, with all but two coordinates lost.
        raise ValueError("SciPy saves only matrices before 1.17; upgrade it, or save as .ust")
    save_npz(file, tensor.to_scipy())
