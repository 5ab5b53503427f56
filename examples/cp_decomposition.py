"""The CP decomposition of a sparse tensor with three axes, by alternating least squares."""

import numpy as np

import ust

SHAPE, RANK = (300, 200, 100), 4

rng = np.random.default_rng(0)
planted = [rng.random((n, RANK)) * (rng.random((n, RANK)) < 0.1) for n in SHAPE]
X = ust.einsum("ir,jr,kr->ijk", *(ust.asarray(each, "csr") for each in planted), format="csf")
print(f"{X.nnz:,} entries in shape {X.shape}")

U, V, W = (rng.random((n, RANK)) for n in SHAPE)


def solved(product, first, second):
    return product @ np.linalg.pinv((first.T @ first) * (second.T @ second))


for _ in range(30):
    U = solved(ust.einsum("ijk,jr,kr->ir", X, V, W), V, W)
    V = solved(ust.einsum("ijk,ir,kr->jr", X, U, W), U, W)
    W = solved(ust.einsum("ijk,ir,jr->kr", X, U, V), U, V)

# The squared distance to the model, which is never formed.
norm, overlap = (X**2).sum(), ust.einsum("ijk,ir,jr,kr->", X, U, V, W)
distance = norm - 2 * overlap + ((U.T @ U) * (V.T @ V) * (W.T @ W)).sum()
assert distance < 0.2 * norm
print(f"the model explains {1 - distance / norm:.2%} of the tensor")
