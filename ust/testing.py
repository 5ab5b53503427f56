"""Tests of any format against dense NumPy. They use only public calls, and need no test runner."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import ust
from ust.formats.dtypes import Array, value_type
from ust.formats.format import as_format

__all__ = ["check_format"]

DTYPES = ("float64", "float32", "complex64", "int32")
_MISFIT = re.compile("not fit|bits cannot|same number of entries")  # a refusal, not a fault
# The formats to convert to and from, by the number of dimensions.
_PARTNERS = {0: ("dense",), 1: ("coo",), 2: ("coo", "csr", "csc")}
_MOST_TRIALS = 48  # conversions spent on finding a pattern that fits
_MOST_SHOWN = 200  # elements of a failing case


def check_format(
    format: Any,
    *,
    device: str = "cpu",
    dtypes: Iterable[Any] = DTYPES,
    shapes: Iterable[Iterable[int]] | None = None,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless tensors in `format` behave as dense NumPy arrays do.

    It checks conversions both ways, raw arrays, transposes, sums, and products on both sides. The
    first dtype meets every shape, by default empty and ragged ones and one large enough for
    threads; the others meet the first shape. A format that refuses some patterns, with a ValueError
    that says they do not fit, is given ones that it takes. The error has a call that repeats it.
    """
    if shapes is None:
        format = format if isinstance(format, ust.TensorFormat) else ust.TensorFormat(format)
        shapes = _shapes(format.ndim)
    sizes = [tuple(shape) for shape in shapes]
    format = as_format(format, len(sizes[0]))  # a name takes its dimensions from the tensor
    names = [value_type(dtype).name for dtype in dtypes]
    cases = [(shape, names[0]) for shape in sizes] + [(sizes[0], name) for name in names[1:]]
    before, entries = ust.get_num_threads(), 0
    ust.set_num_threads(max(before, 3))
    try:
        for shape, dtype in cases:
            entries += _Case(format, shape, dtype, device, seed).run()
    finally:
        ust.set_num_threads(before)
    if not entries and any(all(shape) for shape in sizes):
        raise AssertionError(f"{format} refused every pattern with an entry; pass other `shapes`")


def _shapes(ndim: int) -> list[tuple[int, ...]]:
    """The last two extents vary most. Most are multiples of no block size or vector width."""
    if ndim < 2:
        return [(size,) * ndim for size in (77, 48, 1, 0, 30011)]
    matrices = [(13, 77), (16, 24), (35, 3), (1, 1), (0, 5), (5, 0), (1201 // (ndim - 1), 203)]
    return [(2,) * (ndim - 2) + matrix for matrix in matrices]


@dataclass
class _Case:
    format: ust.TensorFormat
    shape: tuple[int, ...]
    dtype: str
    device: str
    seed: int

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng([self.seed, *self.shape])

    def run(self) -> int:
        """The number of entries that were checked."""
        what, dense = "conversion from dense", None
        try:
            dense, other = self._fitting(), self._fitting()
            if dense is None or other is None:
                return 0
            if not self._fits((dense != 0) | (other != 0)):  # a sum keeps its terms' layout
                other = np.where(dense != 0, self._values(self.shape), dense)
            for what, compute, expected in self._checks(dense, other):  # noqa: B007
                _compare(compute(), expected.astype(self.dtype))  # NumPy widens bfloat16 products
        except Exception as error:
            raise AssertionError(self._report(what, error, dense)) from error
        return int(np.count_nonzero(dense))

    def _report(self, what: str, error: Exception, dense: Array | None) -> str:
        shown = dense is not None and dense.size <= _MOST_SHOWN
        return (
            f"{self.format} failed at {what}: {type(error).__name__}: {error}\n"
            + f"The tensor was\n{dense!r}\n" * shown
            + f"To repeat it:\nust.testing.check_format({str(self.format)!r}, "
            f"device={self.device!r}, dtypes=[{self.dtype!r}], shapes=[{self.shape}], "
            f"seed={self.seed})"
        )

    def _checks(self, dense: Array, other: Array) -> Iterator[tuple[str, Callable[[], Any], Array]]:
        tensor = self._tensor(dense)
        yield "conversion from dense and back", lambda: tensor, dense
        yield "from_levels on its own arrays", partial(_rebuilt, tensor), dense
        yield "a transpose", lambda: tensor.T, dense.T
        for name in _PARTNERS.get(dense.ndim, ("coo", "csf")):
            yield f"conversion to {name}", partial(tensor.convert, name), dense
            source = ust.asarray(dense).to(self.device).convert(name)
            yield f"conversion from {name}", partial(source.convert, self.format), dense
        if not dense.ndim:
            return
        yield "conversion from unsorted duplicates", partial(self._from_duplicates, dense), dense
        if not any(part.format.is_strided for part in tensor.parts):
            yield "a sum", lambda: tensor + self._tensor(other), dense + other
        for columns in [(), (19,)]:
            x = self._values((dense.shape[-1], *columns))
            yield f"A @ x, with x of shape {x.shape}", partial(self._product, tensor, x), dense @ x
            x = self._values((*columns, dense.shape[-2:][0]))
            yield f"x @ A, with x of shape {x.shape}", partial(self._product, x, tensor), x @ dense
        if dense.ndim > 1:
            x = self._values((dense.shape[-2],))
            yield "A.mT @ x", partial(self._product, tensor.mT, x), dense.mT @ x

    def _tensor(self, dense: Array) -> ust.Tensor:
        return ust.asarray(dense).to(self.device).convert(self.format)

    def _placed(self, operand: Any) -> Any:
        if self.device == "cpu" or isinstance(operand, ust.Tensor):
            return operand
        return ust.asarray(operand).to(self.device).to_cupy()

    def _product(self, left: Any, right: Any) -> Any:
        return self._placed(left) @ self._placed(right)

    def _from_duplicates(self, dense: Array) -> ust.Tensor:
        values = dense[np.nonzero(dense)]
        order = self.rng.permutation(2 * len(values))
        coords = np.tile(np.nonzero(dense), 2)[:, order]
        values = np.concatenate([values, np.zeros_like(values)])[order]
        crd = {k: row.copy() for k, row in enumerate(coords)}
        source = ust.from_levels("coo", dense.shape, {0: [0, len(values)]}, crd, values)
        return source.to(self.device).convert(self.format)

    def _values(self, shape: tuple[int, ...]) -> Array:
        """Small whole numbers, none zero, so that sums are exact in any order."""
        values: Any = self.rng.choice([-2, -1, 1, 2, 3], shape)
        if np.dtype(self.dtype).kind == "c":
            values = values + 1j * self.rng.integers(-2, 3, shape)
        return np.asarray(values).astype(self.dtype)

    def _fitting(self) -> Array | None:
        """Random values in a pattern that the format takes, or None if it refuses the shape."""
        # Rows are empty, sparse or nearly full, so that there are long gaps and long runs.
        rows = (*self.shape[:-1], 1)[: len(self.shape)]
        density = self.rng.choice([0, 0.05, 0.3, 0.9] if len(self.shape) > 1 else [0.3], rows)
        pattern = np.asarray(self.rng.random(self.shape) < density)
        pattern.flat[-1:] = True  # edges are where levels go wrong
        if not self._fits(pattern):
            if not self._fits(np.zeros_like(pattern)):
                return None
            pattern = self._thinned(pattern)
        return np.where(pattern, self._values(self.shape), np.zeros((), self.dtype))

    def _fits(self, pattern: Array) -> bool:
        try:
            self._tensor(pattern.astype(self.dtype))
        except ValueError as error:
            if not _MISFIT.search(str(error)):
                raise
            return False
        return True

    def _thinned(self, wanted: Array) -> Array:
        """Grow a pattern by random entries, alone or repeated along leading axes, while it fits."""
        pattern = np.zeros_like(wanted)
        for _ in range(_MOST_TRIALS if wanted.size else 0):
            repeated = int(self.rng.integers(wanted.ndim))
            point = self.rng.integers(self.shape)[repeated:]
            trial = pattern.copy()
            trial[(..., *point)] = True
            if self._fits(trial):
                pattern = trial
        return pattern


def _rebuilt(tensor: ust.Tensor) -> Array:
    """The sum of the parts, each made again from its raw arrays."""
    total = np.zeros(tensor.shape, tensor.dtype)
    for part in tensor.parts:
        arrays: dict[str, Any] = {}
        for k, level in enumerate(part.format.levels):
            for name in level.arrays:
                arrays.setdefault(name, {})[k] = part.indices(name, k)
        again = ust.from_levels(part.format, part.shape, val=part.val, **arrays)
        if again.format != part.format:
            raise AssertionError(f"its arrays break the format's claims: they are {again.format}")
        total += again.to_numpy()
    return total


def _compare(actual: Any, expected: Array) -> None:
    actual, expected = ust.asarray(actual).to_numpy(), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(
            f"got {actual.dtype} in shape {actual.shape}, not {expected.dtype} in {expected.shape}"
        )
    wrong = np.argwhere(actual != expected)
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} elements are wrong; the one at {at} is {actual[at]}, not {expected[at]}"
        )
