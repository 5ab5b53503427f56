"""Suites whose result is sparse. Docstrings head their tables."""

from functools import partial
from itertools import permutations

import inputs
import numpy as np
from inputs import Matrices
from report import Report

import ust
from ust.timing import Call, WrongAnswer, race

LAYOUTS = ("csr", "csc", "coo", "bsr")
CANONICAL = "SciPy, canonical"


def convert(matrices: Matrices, report: Report) -> None:
    """A float64 view to another format, against SciPy's call with `copy=True`. ust's results are
    sorted and free of zero fill; where SciPy's plain result is not, "canonical" adds the steps
    that make it so. Blocks are the largest that suit the matrix, or else 2 x 2."""
    for name, source in matrices.items():
        block = inputs.suitable_block(source) or 2
        matrix = inputs.padded(source, block)
        stored = {layout: canonical_conversion(matrix, layout, block) for layout in LAYOUTS}
        for start, end in permutations(LAYOUTS, 2):
            work = f"{start.upper()} to {end.upper()}"
            report.start(f"{name}, {work}")
            contenders = {"SciPy": plain_conversion(stored[start], end, block)}
            if "bsr" in (start, end) or (start, end) == ("csc", "coo"):
                contenders[CANONICAL] = partial(canonical_conversion, stored[start], end, block)
                check_same_storage(CANONICAL, contenders[CANONICAL](), stored[end])
            else:
                check_same_storage("SciPy", contenders["SciPy"](), stored[end])
            target = f"bsr({block}, {block})" if end == "bsr" else end
            contenders["ust"] = partial(ust.asarray(stored[start]).convert, target)
            check_same_storage("ust", contenders["ust"]().to_scipy(), stored[end])

            report.record(race(contenders))
            report.compare(work, "SciPy")
            report.compare(work, CANONICAL)
            report.compare("all", "SciPy")
            report.compare("all", CANONICAL, [CANONICAL if CANONICAL in contenders else "SciPy"])


def plain_conversion(matrix, layout: str, block: int) -> Call:
    options = {"blocksize": (block, block)} if layout == "bsr" else {}
    return partial(getattr(matrix, f"to{layout}"), copy=True, **options)


def canonical_conversion(matrix, layout: str, block: int):
    """Through CSR, which sorts in linear time and is where fill is cheapest to drop."""
    rows = matrix.tocsr(copy=False)
    if matrix.format == "bsr":
        rows.eliminate_zeros()
    if layout != "bsr":
        return rows.asformat(layout, copy=False)
    blocks = rows.tobsr((block, block))
    blocks.sort_indices()
    return blocks


def check_same_storage(name: str, result, expected) -> None:
    """Array for array, so that order and fill count too."""
    if (result.format, result.shape) != (expected.format, expected.shape):
        raise WrongAnswer(f"{name} gives {result!r}, not {expected!r}")
    for part in ("coords", "data") if expected.format == "coo" else ("indptr", "indices", "data"):
        if not np.array_equal(getattr(result, part), getattr(expected, part)):
            raise WrongAnswer(f"{name} differs from SciPy's canonical result in `{part}`")
