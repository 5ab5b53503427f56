"""Every operation through every interface, worst first: python benchmarks/sweep.py

The inputs are generated, and nothing was tuned to them. Each variant changes one thing about the
first. Run it again with UST_CPU=avx2 to see a processor without AVX-512.
"""

import itertools
import math
import re
import statistics
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import click
import inputs
import layers
import numpy as np
import operations
import peers
from report import markdown_table
from scipy.sparse import coo_array, csr_array

import ust
from ust.planner import recycling
from ust.timing import Call, format_seconds, interleave, take_turn

ROW_LENGTH = 10


class Variant(NamedTuple):
    pattern: str = "uniform"
    layout: str = "csr"
    dtype: str = "float64"
    interface: str = "tensor"  # or "scipy" and "torch", given directly; "plan"; or "layer"
    strided: bool = False

    def __str__(self) -> str:
        changes = (
            str(x) if x is not True else "strided" for x, y in zip(self, Variant()) if x != y
        )
        return ", ".join(changes) or "plain"


VARIANTS = [
    Variant(),
    *(Variant(pattern=name) for name in ("banded", "skewed")),
    *(Variant(layout=name) for name in ("csc", "coo")),
    *(Variant(dtype=name) for name in ("float32", "complex128", "int32")),
    *(Variant(interface=name) for name in ("scipy", "torch", "plan", "layer")),
    Variant(strided=True),
]
PRODUCTS: operations.Work = {
    "A @ x": lambda a, o: o.matmul(a, o.x),
    "A @ X": lambda a, o: o.matmul(a, o.X),
    "x @ A": lambda a, o: o.matmul(o.x, a),
    "X @ A": lambda a, o: o.matmul(o.X.T, a),
}
OTHERS: operations.Work = {
    "A @ B": lambda a, o: o.sorted(a @ o.b),
    "A.T + B": lambda a, o: a.T + o.b,
    "other layout": lambda a, o: o.flipped(a),
    "new rows @ X": lambda a, o: a[next(o.batches)] @ o.X,
    "new rows * 2.5": lambda a, o: a[next(o.batches)] * 2.5,
    **operations.ELEMENTWISE,
    **operations.REDUCTIONS,
    **operations.STRUCTURE,
    **operations.INDEXING,
}
# What other libraries' arrays are handed to.
DIRECT = {
    "A * 2.5": lambda a, o: ust.multiply(a, 2.5),
    "A - B": lambda a, o: ust.subtract(a, o.foreign),
    "sum of each row": lambda a, o: ust.sum(a, 1),
    "tril": lambda a, o: ust.tril(a),
}


def generated(pattern: str, entries: int) -> csr_array:
    rng, side = np.random.default_rng(entries), max(entries // ROW_LENGTH, 30)
    rows, columns = rng.integers(side, size=(2, entries), dtype=np.int32)
    if pattern == "banded":
        columns = (rows + rng.integers(-20, 21, entries, np.int32)) % side
    elif pattern == "skewed":
        rows = (side * rng.random(entries) ** 3).astype(np.int32)
    return inputs.with_random_values(coo_array((np.ones(entries), (rows, columns)), (side, side)))


def cases(variant: Variant, entries: int, works: str) -> Iterator[tuple[str, dict[str, Call]]]:
    if variant.interface == "layer":
        yield from (each for each in layers.cases(entries) if re.search(works, each[0]))
        return
    source = generated(variant.pattern, entries)
    source = (source * 9 if variant.dtype == "int32" else source).astype(variant.dtype)
    matrix, side = source.asformat(variant.layout), source.shape[0]
    theirs, ours = operations.operands(source, variant.layout)
    step, flipped = 1 + variant.strided, "csr" if variant.layout == "csc" else "csc"
    wide = (9 * inputs.random_dense((side, 16 * step), np.float32)).astype(variant.dtype)
    rng = np.random.default_rng(7)
    batches = [rng.integers(side, size=side // 4) for _ in range(min(256, 2**22 // side + 1))]
    for each in (theirs, ours):
        each.X, each.x = wide[:, ::step], np.tile(wide[:, 0], step)[::step]
    theirs.matmul = ours.matmul = lambda left, right: left @ right
    theirs.flipped, ours.flipped = (lambda a: a.asformat(flipped)), (lambda a: a.convert(flipped))
    operand, suite = ust.asarray(matrix), PRODUCTS | ({} if variant.strided else OTHERS)
    if variant.interface != "tensor":
        ours.matmul, ours.foreign, suite = ust.matmul, theirs.b, PRODUCTS
    if variant.interface == "scipy":
        operand, suite = matrix, PRODUCTS | {name: OTHERS[name] for name in DIRECT}
    if variant.interface == "torch":
        operand = matrix = peers.torch_csr(matrix)
        for each in (theirs, ours):
            each.X, each.x = map(peers.load_torch().from_numpy, (each.X, each.x))
    for work, function in suite.items():
        needs_reals = variant.dtype.startswith("complex") and re.search(
            "max|min|[<>]|astype|elim", work
        )
        if re.search(works, work) and not needs_reals:
            theirs.batches, ours.batches = itertools.cycle(batches), itertools.cycle(batches)
            own = DIRECT.get(work, function) if variant.interface == "scipy" else function
            if variant.interface == "plan":
                ours.matmul = partial(ust.plan, ust.matmul)
                ours.matmul = function(operand, ours)
            if variant.layout == "coo" and re.search("listed|new rows|mask", work):
                function = partial(through_csr, function)
            calls = partial(function, matrix, theirs), partial(own, operand, ours)
            try:
                calls[0]()
            except (TypeError, NotImplementedError):  # SciPy lacks it for this format or type
                continue
            for _ in batches if work.startswith("new rows") else ():
                calls[1]()  # each class of sizes is planned once
            theirs.batches, ours.batches = itertools.cycle(batches), itertools.cycle(batches)
            yield work, dict(zip(("peer", "ust"), calls))


def through_csr(function, matrix: coo_array, others):
    """SciPy's COO takes quadratic time over an index array, so its users convert first."""
    return function(matrix.tocsr(), others)


class Measured(NamedTuple):
    ratio: float
    seconds: float
    nbytes: int  # the most that NumPy held at once, beyond the operands


def measured(calls: dict[str, Call], seconds: float) -> Measured:
    operations.check_equal(calls["ust"](), calls["peer"]())
    with mock.patch.object(recycling, "_MOST_IDLE", 0):  # its blocks would not be traced
        tracemalloc.start()
        with ThreadPoolExecutor(1) as fresh:  # a thread that has kept no scratch memory
            fresh.submit(calls["ust"]).result()
        _, nbytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    turns = {name: partial(take_turn, call, seconds, seconds) for name, call in calls.items()}
    times = interleave(turns, rounds=3)
    return Measured(times["peer"] / times["ust"], times["ust"], nbytes)


@click.command()
@click.option("--entries", default="100,10000,1000000,30000000", show_default=True)
@click.option("--works", default="", help="Only the operations that match this expression.")
@click.option("--variants", default="", help="Only the variants that match this expression.")
@click.option("--below", default=0.9, show_default=True, help="List the ratios below this.")
@click.option("--seconds", default=0.005, show_default=True, help="The length of each turn.")
def main(entries: str, works: str, variants: str, below: float, seconds: float) -> None:
    """The peer is SciPy on the same format, torch for its operands, or torch's faster layer."""
    peers.load_torch()
    sizes = list(map(int, entries.split(",")))
    found: dict[int, dict[tuple[str, Variant], Measured]] = {size: {} for size in sizes}
    for variant, size in itertools.product(VARIANTS, sizes):
        for work, calls in cases(variant, size, works) if re.search(variants, str(variant)) else ():
            click.echo(f"{work}, {variant}, {size:,}\x1b[K\r", nl=False, err=True)
            found[size][work, variant] = measured(calls, seconds)
    every = [(each, *case, size) for size in sizes for case, each in found[size].items()]
    rows = [
        [*case, f"{each.ratio:.2f}x", format_seconds(each.seconds)]
        for each, *case in sorted(every, key=lambda row: row[0])
        if each.ratio < below
    ]
    print(markdown_table(["Work", "Variant", "Entries", "Ratio", "Time"], rows), end="\n\n")
    print(markdown_table(SUMMARY, list(summary(found))))


SUMMARY = ["Entries", "Cases", "Mean", "Below 0.9x", "Time for 10x the entries", "Memory"]


def summary(found: dict[int, dict[tuple[str, Variant], Measured]]) -> Iterator[list]:
    for smaller, size in itertools.pairwise([None, *found]):
        own, earlier = found[size], found.get(smaller, {})
        ratios = [each.ratio for each in own.values()]
        mean, slow = statistics.geometric_mean(ratios), sum(ratio < 0.9 for ratio in ratios)
        decades = math.log10(size / (smaller or 1))
        growths = (growth(own, earlier, field, decades) for field in ("seconds", "nbytes"))
        yield [f"{size:,}", len(own), f"{mean:.2f}x", slow, *growths]


def growth(own: dict, earlier: dict, field: str, decades: float) -> str:
    """The median factor for each tenfold, and the steepest."""
    factors = {
        case: (getattr(own[case], field) / getattr(earlier[case], field)) ** (1 / decades)
        for case in own.keys() & earlier.keys()
    }
    if not factors:
        return ""
    work, variant = steepest = max(factors, key=factors.__getitem__)
    median = statistics.median(factors.values())
    return f"{median:.1f}x; at most {factors[steepest]:.1f}x ({work}, {variant})"


if __name__ == "__main__":
    main()
