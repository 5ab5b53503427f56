"""Improve a deliberately poor schedule: edit it, rank the edits, time a few, and use the best."""

import itertools
import re

import numpy as np
import scipy.sparse

import ust
from ust import schedules

rng = np.random.default_rng(0)
matrix = scipy.sparse.random_array((2000, 2000), density=0.01, rng=rng, dtype=np.float32).tocsr()
A, x = ust.asarray(matrix), rng.random((2000, 64), np.float32)
plan = ust.plan(ust.matmul, A, x)
nest = re.split("(?m)^ *arithmetic", plan.schedule)[0]  # what to compute; the rest is how

poor = nest + "arithmetic strict\ntasks one\nfor k\nfor i\nfor j\n"
plan.schedule = poor
before = schedules.measure(poor, "full", call=lambda: plan(A, x))


def edits():
    for tasks, copies, lanes, order in itertools.product(
        ["one", "own i"], [1, 2, 4], [1, 4, 8, 16], itertools.permutations("ijk")
    ):
        loops = {index: f"for {index}" for index in "ij"}
        loops["k"] = f"for k: steps {copies}x{lanes}, 1x{lanes}" + " masked" * (lanes > 1)
        yield "\n".join([nest, "arithmetic strict", f"tasks {tasks}", *map(loops.get, order)])


candidates = list(edits())
print("One that is refused:", schedules.check(candidates[2]))
likely = schedules.rank(candidates, k=4)  # nothing is compiled for this
best = min(likely, key=lambda each: schedules.measure(each.text, "short").seconds)

plan.schedule = best.text
after = schedules.measure(best.text, "full", call=lambda: plan(A, x))
assert np.allclose(plan(A, x), matrix @ x, rtol=1e-5)
print(f"The best of {len(candidates)}:{best.text.removeprefix(nest)}")
print(f"before, {before}\nafter, {after}\n{before.seconds / after.seconds:.1f}x as fast")
schedules.reset()
