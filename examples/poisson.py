"""Poisson's equation by SciPy's conjugate gradients, with a tensor as matrix and preconditioner."""

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import cg

import ust

SIDE = 100

line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
A = ust.asarray(scipy.sparse.kronsum(line, line, format="csr"))
source = np.ones(SIDE * SIDE)

# An approximate inverse that is itself sparse: K @ K.T, with K = I - (lower triangle) / diagonal.
identity = scipy.sparse.eye_array(SIDE * SIDE, format="csr")
K = ust.subtract(identity, ust.tril(A, -1) / A.diagonal())
preconditioner = K @ K.T

for name, M in {"plain": None, "preconditioned": preconditioner}.items():
    steps = []
    solution, _ = cg(A, source, rtol=1e-8, M=M, callback=steps.append)
    residual = np.linalg.norm(A @ solution - source) / np.linalg.norm(source)
    assert residual < 1e-7
    print(f"{name}: {len(steps)} iterations, residual {residual:.1e}")
