"""The operands. Matrices are chosen by their structure, never by their names."""

import math
from pathlib import Path

import numpy as np
import scipy.sparse
from scipy.sparse import coo_array, csr_array

from ust.cli.matrices import block_occupancy, diagonal_occupancy
from ust.files import read_matrix
from ust.planner import memory, recycling

Matrices = dict[str, csr_array]

LEAST_ENTRIES = 40_000
SUFFIXES = (".npz", ".mtx", ".mtx.gz", ".mtx.bz2")
CACHE_LINE = 64
PANELS = "(i, j) -> (j / 64: dense, i: dense, j % 64: compressed)"


def load_matrices(folder: Path, only: list[str] | None) -> Matrices:
    paths = {
        path.name.removesuffix(suffix): path
        for path in sorted(folder.iterdir())
        for suffix in SUFFIXES
        if path.name.endswith(suffix)
    }
    if unknown := [name for name in only or () if name not in paths]:
        raise ValueError(f"{folder} has no {', '.join(unknown)}; it has {', '.join(paths)}")
    matrices = {}
    for name in only or paths:
        stored = read_matrix(paths[name])
        if stored.ndim == 2 and (only or stored.nnz >= LEAST_ENTRIES):
            matrices[name] = with_random_values(stored)
    if not matrices:
        raise ValueError(f"{folder} has no matrix with {LEAST_ENTRIES:,} entries or more")
    return matrices


def with_random_values(pattern, seed: int = 0) -> csr_array:
    """Canonical float64 CSR with 32-bit indices, which is what every peer is fastest on."""
    matrix = csr_array(pattern, copy=True)
    matrix.sum_duplicates()
    values = np.random.default_rng(seed).standard_normal(matrix.nnz)
    indices, pointers = scipy.sparse.safely_cast_index_arrays(matrix, np.int32)
    return csr_array((values, indices, pointers), shape=matrix.shape)


def aligned_empty(shape: tuple[int, ...], dtype) -> np.ndarray:
    """An array that starts a cache line, as torch's own do and as MKL's manual asks.

    It comes from ust's allocator, so a peer that is handed its output gains as much from that.
    """
    raw = recycling.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, memory.BYTE)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % CACHE_LINE)


def random_dense(shape: tuple[int, ...], dtype) -> np.ndarray:
    dense = aligned_empty(shape, dtype)
    np.random.default_rng(1).random(dtype=dtype, out=dense)
    dense -= 0.5
    return dense


def product_operands(matrix: csr_array, columns: int | None) -> tuple[csr_array, np.ndarray]:
    """SpMV (no columns) is measured in float64, and SpMM in float32."""
    if columns is None:
        return matrix, random_dense(matrix.shape[1:], np.float64)
    return matrix.astype(np.float32), random_dense((matrix.shape[1], columns), np.float32)


def operand_name(columns: int | None) -> str:
    return "vector" if columns is None else f"{columns} columns"


def suitable_block(matrix: csr_array) -> int | None:
    """The largest block that is mostly entries."""
    return next((size for size in (6, 4, 3, 2) if block_occupancy(matrix, size) >= 0.6), None)


def suits_diagonals(matrix: csr_array) -> bool:
    return diagonal_occupancy(matrix) >= 0.4


def is_pruned_layer(matrix: csr_array) -> bool:
    return max(matrix.shape) <= 16_384 and matrix.nnz >= 0.04 * math.prod(matrix.shape)


def padded(matrix: csr_array, block: int) -> csr_array:
    """With empty rows and columns added, because SciPy's blocks must divide the shape."""
    larger = matrix.copy()
    larger.resize([extent + -extent % block for extent in matrix.shape])
    return larger


def shuffled(matrix: csr_array) -> coo_array:
    entries = matrix.tocoo()
    order = np.random.default_rng(2).permutation(matrix.nnz)
    coords = tuple(axis[order] for axis in entries.coords)
    return coo_array((entries.data[order], coords), shape=matrix.shape)


def shifted(matrix: csr_array) -> csr_array:
    """Each entry one column on, which overlaps the original wherever entries are adjacent."""
    columns = (matrix.indices + 1) % matrix.shape[1]
    return with_random_values(csr_array((matrix.data, columns, matrix.indptr), matrix.shape), 3)


def tiled(matrix: csr_array, entries: int) -> csr_array:
    """Copies along the diagonal, enough to reach a number of entries."""
    copies = scipy.sparse.eye_array(math.ceil(entries / matrix.nnz), dtype=bool)
    return with_random_values(scipy.sparse.kron(copies, matrix.astype(bool), format="csr"))


def one_of_each_kind(matrices: Matrices) -> Matrices:
    """The matrices at the extremes of row length, unevenness, blocks and diagonals."""
    measures = (
        lambda matrix: matrix.nnz / matrix.shape[0],
        lambda matrix: matrix.shape[0] / matrix.nnz,
        lambda matrix: np.diff(matrix.indptr).std() * matrix.shape[0] / matrix.nnz,
        lambda matrix: block_occupancy(matrix, 3),
        diagonal_occupancy,
    )
    names = [max(matrices, key=lambda name: measure(matrices[name])) for measure in measures]
    return {name: matrices[name] for name in names}


def random_matrix(shape: tuple[int, int], entries: int) -> csr_array:
    places = np.random.default_rng(4).choice(math.prod(shape), entries, replace=False)
    return with_random_values(coo_array((np.ones(entries), np.unravel_index(places, shape)), shape))


def small_matrix() -> csr_array:
    return random_matrix((100, 100), 300)


def with_full_row(matrix: csr_array, row: int) -> csr_array:
    full = csr_array(np.ones((1, matrix.shape[1])))
    return with_random_values(scipy.sparse.vstack([matrix[:row], full, matrix[row:]]))
