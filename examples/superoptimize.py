"""Fit a low-rank model to a sparse matrix, with a loss and a gradient that are written as dense."""

import numpy as np
import scipy.sparse

import ust


@ust.superoptimize(budget=10)
def step(S, U, V):
    error = U @ V.T - S  # 4 million elements, which the plan never forms
    return ust.sum(error**2), U - 0.02 * error @ V


random = np.random.default_rng(0)
S = scipy.sparse.random_array((2000, 2000), density=0.005, format="csr", rng=random)
U, V = random.standard_normal((2, 2000, 8)) / 10
for _ in range(5):
    loss, U = step(S, U, V)
    print(f"loss {loss:.1f}")
print(step.report)
