"""Shortest paths by Bellman and Ford's method, which is a product over the min-plus semiring."""

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import dijkstra

import ust

TOWNS = 5_000

roads = scipy.sparse.random_array((TOWNS, TOWNS), density=6 / TOWNS, format="csr", rng=0)
incoming = ust.asarray(roads).T.convert("csr")

distance = np.full(TOWNS, np.inf)
distance[0] = 0
while True:
    by_one_more_road = ust.matmul(incoming, distance, semiring="min_plus")
    if (by_one_more_road >= distance).all():
        break
    distance = np.minimum(distance, by_one_more_road)

assert np.allclose(distance, dijkstra(roads, indices=0))
reached = distance[np.isfinite(distance)]
print(f"{len(reached):,} towns can be reached, the farthest at {reached.max():.2f}")

two_roads = ust.matmul(roads, roads, semiring="min_plus")
print(f"{two_roads.nnz:,} pairs of towns are two roads apart")
