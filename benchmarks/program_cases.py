"""The superoptimizer's programs, written the plain way, and what an expert would write instead."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import inputs
import numpy as np
import peers
import scipy.sparse
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array

import ust
from ust.timing import Call

EPSILON = 1e-6
GRAPHS = ("astro-ph", "email-Enron")  # a graph of co-authors, and one with a power law
_MOST_DENSE = 3e8  # elements of an intermediate, beyond which a plain program is not run


class Case(NamedTuple):
    size: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    peers: dict[str, Call]
    unfused_fits: bool = True


def rmsnorm(X):
    return X / ust.sqrt(ust.mean(X * X, axis=-1, keepdims=True) + EPSILON)


def torch_rmsnorm(X):
    return F.rms_norm(X, X.shape[-1:], eps=EPSILON)


def normal(*shape: int, scale: float = 1.0):
    return torch.randn(shape) * scale


def both(name: str, function, *arguments) -> dict[str, Call]:
    """Eager, and compiled for these very shapes."""
    torch.compiler.reset()
    compiled = torch.compile(function, dynamic=False)
    return {name: partial(function, *arguments), f"{name}, compiled": partial(compiled, *arguments)}


def packed(W, rows: int):
    """`X @ W` by oneDNN."""
    weight = torch.ops.mkldnn._reorder_linear_weight(W.T.contiguous(), rows)
    return lambda X: torch.ops.mkldnn._linear_pointwise(X, weight, None, "none", [], "")


def layers(function, written, weights: int):
    """`written` takes a function for each product."""

    def plain(X, *matrices):
        return written(X, *(partial(torch.matmul, other=W) for W in matrices))

    def cases(folder: Path) -> Iterator[Case]:
        for n, d in ((8, 1024), (16, 4096)):
            X, *matrices = normal(n, d), *(normal(d, d, scale=d**-0.5) for _ in range(weights))
            calls = both("torch", plain, X, *matrices)
            calls["oneDNN"] = partial(written, X, *(packed(W, n) for W in matrices))
            yield Case(f"n = {n}, d = {d}", function, (X, *matrices), calls)

    return cases


def attention(prepare, torch_prepare):
    def function(Q, K, V):
        return ust.softmax(prepare(Q) @ K.mT) @ V

    def plain(Q, K, V):
        return torch.softmax(torch_prepare(Q) @ K.mT, -1) @ V

    def fused(Q, K, V):
        return F.scaled_dot_product_attention(torch_prepare(Q), K, V, scale=1.0)

    def cases(folder: Path) -> Iterator[Case]:
        for n in (1, 128):
            QKV = normal(2, 8, n, 128), normal(2, 8, 1024, 128, scale=0.1), normal(2, 8, 1024, 128)
            calls = both("torch", plain, *QKV) | {"fused attention": partial(fused, *QKV)}
            yield Case(f"{n} of 1024", function, QKV, calls)

    return cases


def low_rank(folder: Path) -> Iterator[Case]:
    def function(X, W, A, B):
        return X @ W + (X @ A) @ B

    X, W, A, B = normal(16, 4096), normal(4096, 4096), normal(4096, 16), normal(16, 4096)
    calls, products = both("torch", function, X, W, A, B), [packed(M, 16) for M in (W, A, B)]
    calls["oneDNN"] = lambda: products[0](X) + products[2](products[1](X))
    yield Case("n = 16, d = 4096", function, (X, W, A, B), calls)


def spmm(matrix: csr_array, like) -> dict[str, Callable[[Any], Any]]:
    """Each library's product of a fixed matrix with tensors like this one."""
    A = peers.torch_csr(matrix)
    if like.ndim == 1:
        found = {"torch CSR": partial(torch.mv, A)}
    else:
        found = {
            "torch CSR": lambda X: torch.addmm(
                out := X.new_empty(len(A), X.shape[1]), A, X, beta=0, out=out
            ),
            "torch CSR reduce": lambda X: torch.sparse.mm(A, X, "sum"),
        }
    if mkl := peers.load_mkl():
        call = peers.mkl_product(mkl, matrix, like.numpy())

        def by_mkl(X):
            if X is not like:  # the call is bound to that one's memory
                like.copy_(X)
            return torch.from_numpy(call())

        found["MKL"] = by_mkl
    return found


def pruned(folder: Path) -> Iterator[Case]:
    def function(X, Wg, Wu):
        return ust.silu(rmsnorm(X) @ Wg) * (rmsnorm(X) @ Wu)

    def plain(X, Wg, Wu):
        return F.silu(torch_rmsnorm(X) @ Wg) * (torch_rmsnorm(X) @ Wu)

    def expert(product, X):
        """The two weights are stacked, so that one call serves."""
        gate, up = product(torch_rmsnorm(X).T.contiguous().squeeze(1)).chunk(2)
        return (F.silu(gate) * up).reshape(-1, len(X)).T

    d = 4096
    dense = [normal(d, d, scale=0.05) * (torch.rand(d, d) < 0.1) for _ in range(2)]
    rows = [csr_array(W.T.numpy()) for W in dense]
    for n in (1, 16):
        X, products = normal(n, d), [packed(W, n) for W in dense]
        calls = both("torch", plain, X, *dense)
        for name, product in spmm(scipy.sparse.vstack(rows), normal(d, n).squeeze(1)).items():
            calls[name] = partial(expert, product, X)
        calls["oneDNN"] = lambda X=X, p=products: F.silu(p[0](Y := torch_rmsnorm(X))) * p[1](Y)
        weights = [ust.asarray(each, copy=True).T for each in rows]
        yield Case(f"n = {n}, d = {d}", function, (X, *weights), calls)


def with_values(A, values):
    return torch.sparse_csr_tensor(A.crow_indices(), A.col_indices(), values, A.shape)


def row_softmax(logits, rows, offsets):
    peaks = torch.segment_reduce(logits, "max", offsets=offsets, unsafe=True)
    weights = (logits - peaks[rows]).exp()
    return weights / torch.segment_reduce(weights, "sum", offsets=offsets, unsafe=True)[rows]


def edges(matrix: csr_array):
    listed = matrix.tocoo()
    return [torch.from_numpy(x.astype(np.int64)) for x in (listed.row, listed.col, matrix.indptr)]


def either_product(name: str, operands: Callable[[], tuple[Any, Any]]) -> dict[str, Call]:
    """A product with a sparse matrix whose values are new in each call."""
    return {
        name: lambda: torch.sparse.mm(*operands()),
        f"{name} reduce": lambda: torch.sparse.mm(*operands(), "sum"),
    }


def masked_attention(folder: Path) -> Iterator[Case]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def function(Q, K, V, M):
        return ust.softmax(Q @ K.T, mask=M) @ V

    def plain(Q, K, V, M):
        return torch.softmax((Q @ K.T).masked_fill(~M, -torch.inf), -1) @ V

    def expert(A, rows, offsets):
        logits = torch.sparse.sampled_addmm(A, Q, K.T, beta=0).values()
        return with_values(A, row_softmax(logits, rows, offsets)), V

    n = 4096
    Q, K, V = normal(n, 64), normal(n, 64, scale=0.125), normal(n, 64)
    blocks = (torch.rand(64, 64) < 0.035) | torch.eye(64, dtype=torch.bool)
    rules = {
        "window": lambda b, h, i, j: (i - j).abs() <= 103,
        "blocks": lambda b, h, i, j: blocks[i // 64, j // 64],
    }
    heads = [each[None, None] for each in (Q, K, V)]
    for name, rule in rules.items():
        M = rule(0, 0, torch.arange(n)[:, None], torch.arange(n))
        matrix = csr_array(M.numpy(), dtype=np.float32)
        rows, _, offsets = edges(matrix)
        calls = both("torch", plain, Q, K, V, M)
        calls |= either_product(
            "torch CSR", partial(expert, peers.torch_csr(matrix), rows, offsets)
        )
        calls["fused attention"] = partial(F.scaled_dot_product_attention, *heads, M, scale=1.0)
        mask = create_block_mask(rule, 1, 1, n, n, "cpu", BLOCK_SIZE=64)
        flex = torch.compile(flex_attention, dynamic=False)
        calls["FlexAttention, compiled"] = partial(flex, *heads, block_mask=mask, scale=1.0)
        for format in ("csr", "bsr(16, 16)"):  # FlexAttention gets its mask in blocks too
            sparse = ust.asarray(matrix, format=format, copy=True)
            yield Case(f"{name}, {format}", function, (Q, K, V, sparse), calls)


def on_graphs(build: Callable[..., Iterator[Case]]):
    def cases(folder: Path) -> Iterator[Case]:
        for name, matrix in inputs.load_matrices(folder, list(GRAPHS)).items():
            matrix = matrix.astype(np.float32)
            for case in build(matrix, ust.asarray(matrix, copy=True), peers.torch_csr(matrix)):
                fits = case.unfused_fits or matrix.shape[0] ** 2 < _MOST_DENSE
                yield case._replace(
                    size=", ".join(filter(None, [name, case.size])), unfused_fits=fits
                )

    return cases


@on_graphs
def sampled_product(matrix, S, A) -> Iterator[Case]:
    def function(S, U, V):
        return (S * (U @ V.T)) @ V

    def expert():
        sampled = torch.sparse.sampled_addmm(A, U, V.T, beta=0)
        sampled.values().mul_(A.values())
        return sampled, V

    def by_edges(values, U, V):
        weights = values * (U[rows] * V[columns]).sum(1)
        return torch.zeros_like(U).index_add_(0, rows, weights[:, None] * V[columns])

    (rows, columns, _), U, V = edges(matrix), normal(len(A), 64), normal(len(A), 64)
    calls = either_product("torch CSR", expert) | both("edges", by_edges, A.values().clone(), U, V)
    yield Case("", function, (S, U, V), calls, unfused_fits=False)


@on_graphs
def convolution(matrix, S, A) -> Iterator[Case]:
    def function(A, d, X, W):
        return ust.relu(d * (A @ (d * X)) @ W)

    def expert(product, buffer, dense, d, X, W):
        """The sparse product is taken at the narrower width."""
        if W.shape[0] > W.shape[1]:
            return product(torch.mul(dense(X), d, out=buffer)).mul_(d).relu_()
        return dense(product(torch.mul(X, d, out=buffer)).mul_(d)).relu_()

    d = torch.rand(len(A), 1)
    for before, after in ((128, 32), (32, 128)):
        X, W, buffer = normal(len(A), before), normal(before, after), normal(len(A), 32)
        calls = {"torch": lambda X=X, W=W: torch.relu(d * (A @ (d * X)) @ W)}
        for name, product in spmm(matrix, buffer).items():
            for suffix, dense in (
                ("", partial(torch.mm, mat2=W)),
                (" and oneDNN", packed(W, len(A))),
            ):
                calls[name + suffix] = partial(expert, product, buffer, dense, d, X, W)
        yield Case(f"{before} to {after}", function, (S, d, X, W), calls)


@on_graphs
def graph_attention(matrix, S, A) -> Iterator[Case]:
    def function(A, a, b, X):
        return ust.softmax(ust.relu(a + b.T), mask=A) @ X

    def weights(a, b):
        return row_softmax(torch.relu(a[rows] + b[columns]), rows, offsets)

    def by_edges(a, b, X):
        return torch.zeros_like(X).index_add_(0, rows, weights(a, b)[:, None] * X[columns])

    rows, columns, offsets = edges(matrix)
    a, b, X = normal(len(A)), normal(len(A)), normal(len(A), 64)
    calls = both("edges", by_edges, a, b, X)
    for name, call in both("torch CSR", weights, a, b).items():
        calls |= either_product(name, lambda call=call: (with_values(A, call()), X))
    yield Case("", function, (S, a[:, None], b[:, None], X), calls, unfused_fits=False)


@on_graphs
def squared_error(matrix, S, A) -> Iterator[Case]:
    def function(S, U, V):
        return ust.sum((S - U @ V.T) ** 2)

    def expert(cross):
        return A.values() @ A.values() - 2 * cross() + ((U.T @ U) * (V.T @ V)).sum()

    U, V = normal(len(A), 32, scale=0.03), normal(len(A), 32, scale=0.03)
    crosses = {
        "torch SDDMM": lambda: torch.sparse.sampled_addmm(A, U, V.T, beta=0).values() @ A.values()
    }
    for name, product in spmm(matrix, V).items():
        crosses[name] = lambda product=product: product(V).ravel() @ U.ravel()
    calls = {name: partial(expert, cross) for name, cross in crosses.items()}
    yield Case("", function, (S, U, V), calls, unfused_fits=False)


@on_graphs
def triangles(matrix, S, A) -> Iterator[Case]:
    import graphblas

    def function(A):
        return ust.sum(A * (A @ A))

    def masked(right):
        paths = G.mxm(right).new(mask=G.S)
        return paths.ewise_mult(G).new().reduce_scalar().new().value

    G = graphblas.io.from_scipy_sparse(matrix.copy())
    calls = {"SciPy": lambda: (matrix * (matrix @ matrix)).sum()}
    calls |= {"GraphBLAS": partial(masked, G), "GraphBLAS dot": partial(masked, G.T.new().T)}
    yield Case("", function, (S,), calls)


DENSE = {
    "rmsnorm": layers(lambda X, W: rmsnorm(X) @ W, lambda X, w: w(torch_rmsnorm(X)), 1),
    "swiglu": layers(
        lambda X, Wg, Wu: ust.silu(X @ Wg) * (X @ Wu), lambda X, g, u: F.silu(g(X)) * u(X), 2
    ),
    "normed-glu": layers(
        lambda X, Wu, Wg: (rmsnorm(X) @ Wu) * (rmsnorm(X) @ Wg),
        lambda X, u, g: u(Y := torch_rmsnorm(X)) * g(Y),
        2,
    ),
    "attention": attention(lambda Q: Q, lambda Q: Q),
    "normed-attention": attention(rmsnorm, torch_rmsnorm),
    "low-rank": low_rank,
}
SPARSE = {
    "pruned-swiglu": pruned,
    "masked-attention": masked_attention,
    "sampled-product": sampled_product,
    "convolution": convolution,
    "graph-attention": graph_attention,
    "squared-error": squared_error,
    "triangles": triangles,
}
