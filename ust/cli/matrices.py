"""The operands that commands work on, and measures of their structure."""

from pathlib import Path

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from ust.formats.dtypes import Array

from ..files import read_matrix

BLOCK = 4


def matrix_in(file: Path | None) -> csr_array:
    return _generated_matrix() if file is None else _load(file)


def dense_operand(matrix: csr_array, columns: int) -> Array:
    shape = (matrix.shape[1],) if columns == 1 else (matrix.shape[1], columns)
    return np.random.default_rng(1).standard_normal(shape).astype(matrix.dtype)


def diagonal_count(matrix: csr_array) -> int:
    """How many diagonals hold an entry."""
    rows, columns = matrix.tocoo(copy=False).coords
    return len(np.unique(columns.astype(np.int64) - rows))


def diagonal_occupancy(matrix: csr_array) -> float:
    """The share of DIA's slots that would hold an entry."""
    return matrix.nnz / max(1, diagonal_count(matrix) * matrix.shape[1])


def block_occupancy(matrix: csr_array, size: int) -> float:
    """The share of the slots in square blocks that would hold an entry."""
    coords = tuple(axis // size for axis in matrix.tocoo(copy=False).coords)
    blocks = csr_array((np.ones(matrix.nnz, bool), coords), shape=matrix.shape)
    return matrix.nnz / max(1, blocks.nnz * size**2)


def _generated_matrix(side: int = 80) -> csr_array:
    """A square grid with several unknowns a node, so that both blocks and diagonals suit it."""
    line = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    grid = scipy.sparse.kronsum(line, line)
    matrix = csr_array(scipy.sparse.kron(grid, np.ones((BLOCK, BLOCK)), format="csr"))
    matrix.data = np.random.default_rng(0).uniform(0.5, 1.5, matrix.nnz)
    return matrix


def _load(file: Path) -> csr_array:
    stored = read_matrix(file)
    if stored.ndim != 2:
        raise ValueError(f"{file}: expected a matrix, but it has shape {stored.shape}")
    # Integers and patterns are timed as the floating-point products that they are used in.
    dtype = stored.dtype if stored.dtype.char in "fdFD" else np.result_type(stored.dtype, float)
    if np.dtype(dtype).char not in "fdFD":
        raise ValueError(f"{file}: values of type {dtype} are not supported")
    matrix = csr_array(stored.astype(dtype))
    matrix.sum_duplicates()
    return matrix
