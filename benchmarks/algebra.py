"""Suites for sparse results, semirings and higher orders. Docstrings head their tables."""

import operator
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import inputs
import numpy as np
import peers
import scipy.sparse
import scipy.sparse.linalg
from inputs import Matrices
from report import Report
from scipy.sparse import csr_array

import ust
from ust.timing import Call, WrongAnswer, race

BEST = "best peer"
MOST_PRODUCTS = 200_000_000  # multiplications, beyond which one call takes seconds


@cache
def load_graphblas():
    peers.load_torch()
    import graphblas

    return graphblas


def graphblas_matrix(matrix: csr_array):
    return load_graphblas().io.from_scipy_sparse(matrix)


def finished(expression, **options):
    """GraphBLAS leaves a result unsorted until it is waited for."""
    result = expression.new(**options)
    result.wait()
    return result


def measure(report: Report, case: str, contenders: dict[str, Call], expected) -> None:
    report.start(case)
    result = contenders["ust"]()
    result = result.to_scipy() if isinstance(result, ust.Tensor) else np.asarray(result)
    if scipy.sparse.issparse(result) and not result.has_canonical_format:
        raise WrongAnswer("ust's result is not sorted and unique")
    tolerance = 1e-3 if result.dtype == np.float32 else 1e-9
    with np.errstate(invalid="ignore"):
        finite = expected if scipy.sparse.issparse(expected) else expected[np.isfinite(expected)]
        error = abs(result - expected)
        error = error.max() if scipy.sparse.issparse(error) else np.nanmax(error)
    if not error <= tolerance * abs(finite).max():
        raise WrongAnswer(f"ust's result is off by {error}")
    report.record(race(contenders, rounds=3))


def factor_pairs(matrices: Matrices) -> Iterator[tuple[str, csr_array, csr_array]]:
    """A square matrix twice, or else a matrix and its transpose in the cheaper order."""
    for name, matrix in matrices.items():
        flipped = csr_array(matrix.T)
        pairs = [(matrix, flipped), (flipped, matrix)]
        pairs = [(matrix, matrix)] if matrix.shape[0] == matrix.shape[1] else pairs
        counts = [int(np.diff(b.indptr)[a.indices].sum()) for a, b in pairs]
        if min(counts) <= MOST_PRODUCTS:
            yield name, *pairs[np.argmin(counts)]


def sorted_product(left, right):
    result = left @ right
    result.sort_indices()
    return result


def spgemm(matrices: Matrices, report: Report) -> None:
    """Float64 CSR times CSR with sorted output: a square matrix by itself, any other by its
    transpose, if that takes at most 200 million multiplications. torch's result is unsorted."""
    for name, left, right in factor_pairs(matrices):
        a, b = graphblas_matrix(left), graphblas_matrix(right)
        contenders = {
            "SciPy": partial(sorted_product, left, right),
            "torch": peers.product(peers.torch_csr(left), peers.torch_csr(right)),
            "GraphBLAS": lambda a=a, b=b: finished(a.mxm(b)),
            "ust": peers.product(ust.asarray(left), ust.asarray(right)),
        }
        measure(report, name, contenders, left @ right)
        for peer in ("SciPy", "torch", "GraphBLAS"):
            report.compare("sparse x sparse", peer)
        report.compare("sparse x sparse", BEST, ["SciPy", "torch", "GraphBLAS"])


def sddmm(matrices: Matrices, report: Report) -> None:
    """`einsum("ij,ik,jk->ij", S, U, V)` in float32 with k = 64. The peer does not scale by S."""
    torch = peers.load_torch()
    for name, source in matrices.items():
        matrix = source.astype(np.float32)
        u, v = (inputs.random_dense((extent, 64), np.float32) for extent in matrix.shape)
        given = peers.torch_csr(matrix), torch.from_numpy(u), torch.from_numpy(v).T
        contenders = {
            "torch": partial(torch.sparse.sampled_addmm, *given, beta=0),
            "ust": partial(ust.einsum, "ij,ik,jk->ij", ust.asarray(matrix), u, v),
        }
        values = contenders["torch"]().values().numpy() * matrix.data
        expected = csr_array((values, matrix.indices, matrix.indptr), matrix.shape)
        measure(report, name, contenders, expected)
        report.compare("SDDMM", "torch")


def masked(matrices: Matrices, report: Report) -> None:
    """`A @ A` where the square matrix A has entries, in float64, by GraphBLAS's faster method."""
    for name, left, right in factor_pairs(matrices):
        if left is not right:
            continue
        a, flipped, own = (
            graphblas_matrix(left),
            graphblas_matrix(left.T.tocsr()),
            ust.asarray(left),
        )
        mask = ust.asarray(csr_array((np.ones(left.nnz), left.indices, left.indptr), left.shape))
        contenders = {
            "by rows": lambda a=a: finished(a.mxm(a), mask=a.S),
            "by dots": lambda a=a, flipped=flipped: finished(a.mxm(flipped.T), mask=a.S),
            "ust": partial(ust.einsum, "ij,ik,kj->ij", mask, own, own),
        }
        measure(report, name, contenders, (left @ left) * mask.to_scipy())
        report.compare("masked product", "GraphBLAS", ["by rows", "by dots"])


def min_plus(matrices: Matrices, report: Report) -> None:
    """A float64 CSR view times a dense vector in the min-plus semiring."""
    graphblas = load_graphblas()
    for name, matrix in matrices.items():
        x = inputs.random_dense(matrix.shape[1:], np.float64)
        a, vector = graphblas_matrix(matrix), graphblas.Vector.from_dense(x)
        contenders = {
            "GraphBLAS": lambda a=a, x=vector: finished(a.mxv(x, graphblas.semiring.min_plus)),
            "ust": partial(ust.matmul, ust.asarray(matrix), x, semiring="min_plus"),
        }
        measure(report, name, contenders, contenders["GraphBLAS"]().to_dense(np.inf))
        report.compare("min-plus SpMV", "GraphBLAS")


def pairwise(matrices: Matrices, report: Report) -> None:
    """Two float64 CSR views, the second with the first's pattern in arrays of its own, or shifted
    by a column; and sums over each axis."""
    for name, left in matrices.items():
        own = ust.asarray(left)
        others = {"same": inputs.with_random_values(left, seed=5), "shifted": inputs.shifted(left)}
        cases = {
            f"A {sign} B, {pattern} pattern": (
                partial(function, left, right),
                partial(function, own, ust.asarray(right)),
            )
            for sign, function in (("+", operator.add), ("*", operator.mul))
            for pattern, right in others.items()
        }
        for axis in (0, 1):
            cases[f"sum over axis {axis}"] = partial(left.sum, axis), partial(own.sum, axis)
        for work, (theirs, ours) in cases.items():
            measure(report, f"{name}, {work}", {"SciPy": theirs, "ust": ours}, theirs())
            report.compare(work, "SciPy")


def features(matrices: Matrices, report: Report) -> None:
    """`X.T @ u` and `X.T @ X` in float64, on CSR views with 100 times more rows than columns."""
    for name, matrix in matrices.items():
        if matrix.shape[0] < 100 * matrix.shape[1]:
            continue
        own, u = ust.asarray(matrix), inputs.random_dense(matrix.shape[:1], np.float64)
        for work, theirs, ours in (("X.T @ u", u, u), ("X.T @ X", matrix, own)):
            contenders = {"SciPy": lambda x=theirs, m=matrix: m.T @ x}
            contenders["ust"] = lambda x=ours, m=own: m.T @ x
            measure(report, f"{name}, {work}", contenders, matrix.T @ theirs)
            report.compare(work, "SciPy")


def solver(matrices: Matrices, report: Report) -> None:
    """200 iterations of SciPy's `cg` with a tuned tensor, against the same with CSR. The matrices
    are those with a symmetric pattern and rows of even length, made positive definite."""
    for name, source in matrices.items():
        lengths = np.diff(source.indptr)
        even = source.shape[0] == source.shape[1] and lengths.std() < lengths.mean() / 2
        if not even or (source.astype(bool) != source.T.astype(bool)).nnz or lengths.mean() < 5:
            continue
        weights = abs(source + source.T)
        matrix = csr_array(scipy.sparse.diags_array(weights.sum(1) * (1 + 1e-3)) - weights)
        b = inputs.random_dense(matrix.shape[:1], np.float64)

        def solve(matrix, b=b):
            return scipy.sparse.linalg.cg(matrix, b, rtol=0, maxiter=200)[0]

        tuned = ust.tune(matrix, b)
        contenders = {"SciPy": partial(solve, matrix), "ust": partial(solve, tuned)}
        report.start(name)
        if not np.allclose(
            contenders["ust"](), expected := solve(matrix), atol=abs(expected).max() / 1e3
        ):
            raise WrongAnswer("the solutions differ")
        report.record(race(contenders, rounds=3))
        report.compare("rows of 20 entries or more" if lengths.mean() >= 20 else "shorter", "SciPy")


def mttkrp(folder: Path, report: Report) -> None:
    """`einsum("ijk,jr,kr->ir", T, B, C)` at rank 32 in float32, on each .tns.gz file in the folder
    `tensors` beside the matrices, as COO. The peers are pydata/sparse and torch's gathers."""
    import sparse

    torch = peers.load_torch()
    for path in sorted(folder.glob("*.tns.gz")):
        tensor = ust.load(path).convert("coo", "float32")
        coords, values = np.stack([tensor.crd(k) for k in range(3)]), tensor.val
        b, c = (inputs.random_dense((extent, 32), np.float32) for extent in tensor.shape[1:])
        theirs = sparse.COO(coords, values, tensor.shape)
        i, j, k = torch.from_numpy(coords.astype(np.int64))
        given = *map(torch.from_numpy, (values, b, c)), i, j, k, tensor.shape[0]

        def gathering(values, b, c, i, j, k, rows):
            terms = b.index_select(0, j).mul_(c.index_select(0, k)).mul_(values[:, None])
            return torch.zeros(rows, 32).index_add_(0, i, terms)

        def broadcasting(t=theirs, b=b, c=c):
            return (t[..., None] * b[None, :, None] * c[None, None]).sum((1, 2))

        contenders = {
            "torch": partial(gathering, *given),
            "ust": partial(ust.einsum, "ijk,jr,kr->ir", tensor, b, c),
        }
        expected = contenders["torch"]().numpy()
        measure(report, path.name.removesuffix(".tns.gz"), contenders, expected)
        # It takes a thousand times as long, so one call is enough.
        broadcasting()
        report.record(report.times | race({"pydata/sparse": broadcasting}, rounds=1))
        report.compare(report.case, BEST, ["torch", "pydata/sparse"])
