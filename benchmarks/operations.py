"""Suites for the operations that SciPy's sparse arrays have too. Docstrings head their tables."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import inputs
import numpy as np
import scipy.sparse
from inputs import Matrices
from report import Report
from scipy.sparse import csr_array

import ust
from ust.timing import WrongAnswer, race

# Each takes a matrix, and the other operands and the library's functions as attributes.
Work = dict[str, Callable]

ELEMENTWISE: Work = {
    "A * 2.5": lambda a, o: a * 2.5,
    "-A": lambda a, o: -a,
    "abs": lambda a, o: abs(a),
    "A ** 2": lambda a, o: a**2,
    "tanh": lambda a, o: a.tanh(),
    "A > 0.5": lambda a, o: a > 0.5,
    "A * row": lambda a, o: a * o.row,
    "A * column": lambda a, o: a * o.column,
    "A - B": lambda a, o: a - o.b,
    "A * B": lambda a, o: a * o.b,
    "maximum(A, B)": lambda a, o: a.maximum(o.b),
    "A < B": lambda a, o: a < o.b,
    "astype": lambda a, o: a.astype(np.float32),
    "copy": lambda a, o: a.copy(),
}
REDUCTIONS: Work = {
    "sum": lambda a, o: a.sum(),
    "sum of each row": lambda a, o: a.sum(axis=1),
    "sum of each column": lambda a, o: a.sum(axis=0),
    "mean of each row": lambda a, o: a.mean(axis=1),
    "max": lambda a, o: a.max(),
    "max of each row": lambda a, o: a.max(axis=1),
    "min of each column": lambda a, o: a.min(axis=0),
    "count_nonzero": lambda a, o: a.count_nonzero(),
}
STRUCTURE: Work = {
    "reshape": lambda a, o: a.reshape(o.shape),
    "diagonal": lambda a, o: a.diagonal(),
    "tril": lambda a, o: o.tril(a),
    "stack rows": lambda a, o: o.stack([a, o.b], 0),
    "stack columns": lambda a, o: o.stack([a, o.b], 1),
    "eliminate_zeros": lambda a, o: o.eliminate_zeros(o.half_zero),
    "nonzero": lambda a, o: a.nonzero(),
}
INDEXING: Work = {
    "A[i, j]": lambda a, o: a[o.i, o.j],
    "A[i]": lambda a, o: a[o.i],
    "A[:, j]": lambda a, o: a[:, o.j],
    "half of the rows": lambda a, o: a[o.some_rows],
    "every third row": lambda a, o: a[::3],
    "half of the columns": lambda a, o: a[:, o.some_columns],
    "a block": lambda a, o: a[o.some_rows, o.some_columns],
    "listed rows": lambda a, o: a[o.rows],
    "columns by a mask": lambda a, o: a[:, o.mask],
    "listed columns, sorted result": lambda a, o: o.sorted(a[:, o.columns]),
    "listed points": lambda a, o: a[o.points],
}


def elementwise(matrices: Matrices, report: Report) -> None:
    """Elementwise work on a float64 CSR view. B has the pattern of A, shifted by a column. Where
    a result has the pattern of A, ust shares the index arrays and SciPy copies them."""
    measure(ELEMENTWISE, matrices, report)


def reductions(matrices: Matrices, report: Report) -> None:
    """Reductions of a float64 CSR view."""
    measure(REDUCTIONS, matrices, report)


def structure(matrices: Matrices, report: Report) -> None:
    """Rearranging a float64 CSR view. SciPy eliminates zeros in place, so it works on a copy."""
    measure(STRUCTURE, matrices, report)


def indexing(matrices: Matrices, report: Report) -> None:
    """Indexing a float64 CSR view. A list holds a quarter of the rows or columns, shuffled, or
    10,000 points of which half are entries."""
    measure(INDEXING, matrices, report)


def measure(suite: Work, matrices: Matrices, report: Report) -> None:
    for name, matrix in matrices.items():
        theirs, ours = operands(matrix)
        tensor = ust.asarray(matrix)
        for work, function in suite.items():
            report.start(f"{name}, {work}")
            contenders = {
                "SciPy": partial(function, matrix, theirs),
                "ust": partial(function, tensor, ours),
            }
            check_equal(contenders["ust"](), contenders["SciPy"]())
            report.record(race(contenders))
            report.compare(work, "SciPy")
            report.compare("all", "SciPy")


def operands(matrix: csr_array, layout: str = "csr") -> tuple[SimpleNamespace, SimpleNamespace]:
    """SciPy's and ust's."""
    rng, (height, width) = np.random.default_rng(6), matrix.shape
    chosen = rng.integers(matrix.nnz, size=5000)
    entries = np.stack([matrix.indptr.searchsorted(chosen, "right") - 1, matrix.indices[chosen]], 1)
    points = rng.permutation(np.concatenate([entries, rng.integers(matrix.shape, size=(5000, 2))]))
    shared = {
        "row": inputs.random_dense((width,), np.float64),
        "column": inputs.random_dense((height, 1), np.float64),
        "shape": (width, height) if width != height else (1, width * height),
        **dict(zip("ij", entries[0].tolist())),
        "some_rows": slice(height // 4, 3 * height // 4),
        "some_columns": slice(width // 4, 3 * width // 4),
        "rows": rng.permutation(height)[: height // 4],
        "columns": rng.permutation(width)[: width // 4],
        "mask": rng.random(width) < 0.5,
        "points": tuple(points.T.copy()),
    }
    sparse = {"b": inputs.shifted(matrix), "half_zero": matrix.copy()}
    sparse["half_zero"].data[matrix.data.real < 0] = 0
    sparse = {name: each.astype(matrix.dtype).asformat(layout) for name, each in sparse.items()}
    theirs = SimpleNamespace(
        **shared,
        **sparse,
        tril=scipy.sparse.tril,
        stack=lambda parts, axis: (scipy.sparse.vstack, scipy.sparse.hstack)[axis](parts),
        eliminate_zeros=lambda each: in_place(each.copy(), "eliminate_zeros"),
        sorted=lambda each: in_place(each, "sum_duplicates"),
    )
    ours = SimpleNamespace(
        **shared,
        **{name: ust.asarray(each) for name, each in sparse.items()},
        tril=ust.tril,
        stack=ust.concatenate,
        eliminate_zeros=ust.eliminate_zeros,
        sorted=lambda each: each,
    )
    return theirs, ours


def in_place(matrix: csr_array, method: str) -> csr_array:
    getattr(matrix, method)()
    return matrix


def check_equal(result, expected) -> None:
    if isinstance(result, ust.Tensor):
        found, wanted = (csr_array(x, copy=True) for x in (result.to_scipy(), expected))
        for each in (found, wanted):
            each.sum_duplicates()
            each.eliminate_zeros()
        same = found.shape == wanted.shape and np.array_equal(found.indptr, wanted.indptr)
        same = same and np.array_equal(found.indices, wanted.indices)
        same = same and found.dtype == wanted.dtype and close(found.data, wanted.data)
    else:
        wanted = expected.toarray() if scipy.sparse.issparse(expected) else expected
        same = np.shape(result) == np.shape(wanted) and close(
            np.asarray(result), np.asarray(wanted)
        )
    if not same:
        raise WrongAnswer(f"ust gives {result!r}, but SciPy gives {expected!r}")


def close(found: np.ndarray, wanted: np.ndarray) -> bool:
    """Up to the rounding of long sums, which follows the largest values."""
    if wanted.dtype.kind not in "fc":
        return np.array_equal(found, wanted)
    allowed = np.finfo(wanted.dtype).eps ** 0.5
    return np.allclose(found, wanted, allowed, allowed * abs(wanted).max(initial=1))
