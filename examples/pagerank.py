"""PageRank on a random web in which a few pages get most of the links."""

import numpy as np

import ust

PAGES, LINKS, DAMPING = 20_000, 200_000, 0.85

rng = np.random.default_rng(0)
sources, targets = rng.integers(PAGES, size=LINKS), (PAGES * rng.random(LINKS) ** 3).astype(int)
links = ust.from_coords([targets, sources], np.ones(LINKS), (PAGES, PAGES), "csr")

outgoing = links.sum(axis=0)
follow = links / outgoing  # an absent entry stays absent, even where the divisor is zero
dead_ends = outgoing == 0

rank, change, steps = np.full(PAGES, 1 / PAGES), 1.0, 0
while change > 1e-10:
    jump = (1 - DAMPING + DAMPING * rank[dead_ends].sum()) / PAGES
    previous, rank = rank, ust.matmul(follow, rank, alpha=DAMPING) + jump
    change, steps = abs(rank - previous).sum(), steps + 1

assert np.isclose(rank.sum(), 1)
print(f"after {steps} steps, the top pages are {np.argsort(-rank)[:5]}")
