"""NumPy's rules for `matmul`, as index notation."""

from typing import NamedTuple

import numpy as np

from ust.codegen.tracing.contractions import check_matmul
from ust.formats.axes import Dimension

ROW, INNER, COLUMN = map(Dimension, "ijk")


class Indices(NamedTuple):
    left: tuple[Dimension, ...]
    right: tuple[Dimension, ...]
    output: tuple[Dimension, ...]
    shape: tuple[int, ...]


def matmul_indices(left: tuple[int, ...], right: tuple[int, ...]) -> Indices:
    """An axis of length 1 that is broadcast gets an index of its own, which the output lacks."""
    check_matmul(left, right)
    batch = np.broadcast_shapes(left[:-2], right[:-2])

    def batch_indices(shape: tuple[int, ...]) -> list[Dimension]:
        places = enumerate(shape, len(batch) - len(shape))
        return [Dimension(f"{'b' if size == batch[n] else 'unit'}{n}") for n, size in places]

    rows, columns = [ROW] * (len(left) > 1), [COLUMN] * (len(right) > 1)
    return Indices(
        (*batch_indices(left[:-2]), *rows, INNER),
        (*batch_indices(right[:-2]), INNER, *columns),
        (*batch_indices(batch), *rows, *columns),
        (*batch, *left[-2:-1], *right[-1:] * len(columns)),
    )
