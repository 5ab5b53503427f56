"""Names for common formats. A name is only shorthand for text."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from itertools import chain, repeat
from typing import TypeAlias

from .axes import Dimension, standard_dimensions
from .parser import FormatError

Names: TypeAlias = Sequence[Dimension]

_CALL = re.compile(r"\s*(\w+)\s*(?:\(\s*(\d{1,12}(?:\s*,\s*\d{1,12})*)\s*\))?\s*")

# The levels of a matrix whose rows and columns are called `i` and `j`.
_MATRICES: dict[str, Callable[..., str]] = {
    "csr": lambda i, j: f"{i}: dense, {j}: compressed",
    "csc": lambda i, j: f"{j}: dense, {i}: compressed",
    "dcsr": lambda i, j: f"{i}: compressed, {j}: compressed",
    "dcsc": lambda i, j: f"{j}: compressed, {i}: compressed",
    "crow": lambda i, j: f"{i}: compressed, {j}: dense",
    "ccol": lambda i, j: f"{j}: compressed, {i}: dense",
    "dia": lambda i, j: f"{j} - {i}: compressed, {j}: range",
    "diai": lambda i, j: f"{j} - {i}: compressed, {i}: range",
    "diaj": lambda i, j: f"{j} - {i}: compressed, {j}: range",
    "skewdiai": lambda i, j: f"{i} + {j}: compressed, {i}: range",
    "skewdiaj": lambda i, j: f"{i} + {j}: compressed, {j}: range",
    "diai_compact": lambda i, j: f"{j} - {i}: compressed, {i}: compact_range",
    "diaj_compact": lambda i, j: f"{j} - {i}: compressed, {j}: compact_range",
    "skewdiai_compact": lambda i, j: f"{i} + {j}: compressed, {i}: compact_range",
    "skewdiaj_compact": lambda i, j: f"{i} + {j}: compressed, {j}: compact_range",
    "delta": lambda i, j, bits: f"{i}: dense, {j}: delta({bits})",
    "packed_delta": lambda i, j, bits: f"{i}: dense, {j}: delta({bits}, packed)",
    "structured": lambda i, j, n, m: f"{i}: dense, {j} / {m}: dense, {j} % {m}: structured({n})",
    "ell": lambda i, j: f"{i}: dense, {j}: ell",
    "sell": lambda i, j, height, window: f"{i}: dense, {j}: sliced({height}, {window})",
    "bitmap": lambda i, j: f"{i}: dense, {j} / 64: dense, {j} % 64: bitmap",
    "bsr_left": lambda i, j, m, n: (
        f"{i} / {m}: dense, {j} / {n}: compressed, {j} % {n}: dense, {i} % {m}: dense"
    ),
    "bsc_left": lambda i, j, m, n: (
        f"{j} / {n}: dense, {i} / {m}: compressed, {j} % {n}: dense, {i} % {m}: dense"
    ),
    "bsr": lambda i, j, m, n: (
        f"{i} / {m}: dense, {j} / {n}: compressed, {i} % {m}: dense, {j} % {n}: dense"
    ),
    "bsc": lambda i, j, m, n: (
        f"{j} / {n}: dense, {i} / {m}: compressed, {i} % {m}: dense, {j} % {n}: dense"
    ),
}


def _chain(axes: Sequence[object], *first: str, rest: str) -> list[str]:
    """A level for each axis: of the `first` types, and then all of one."""
    return [f"{axis}: {level}" for axis, level in zip(axes, chain(first, repeat(rest)))]


def _coo(names: Names, dense: int = 0) -> list[str]:
    sparse = len(names) - dense
    if dense and sparse < 1:
        raise FormatError(f"coo({dense}) needs more than {dense} dimensions, not {len(names)}")
    root = "compressed" + "(nonunique)" * (sparse > 1)
    return _chain(names, root, *["singleton"] * (sparse - 1), rest="dense")


def _blocked(names: Names, sizes: Sequence[int], *outer: str) -> list[str]:
    if len(names) != len(sizes):
        raise FormatError(f"a block of {len(sizes)} dimensions cannot tile {len(names)}")
    axes = [f"{d} {operator} {size}" for operator in "/%" for d, size in zip(names, sizes)]
    return _chain(axes, *outer, rest="dense")


def _stacked(name: str, batch: str, names: Names, *sizes: int, dense: int = 0) -> list[str]:
    """A matrix format under `batch` levels, and over `dense` trailing dimensions."""
    if len(names) < dense + 2:
        raise FormatError(
            f"{name} needs at least {dense + 2} dimensions, not {len(names)}; try coo"
        )
    *leading, i, j = names[: len(names) - dense]
    matrix = _MATRICES[name](i, j, *sizes)
    trailing = names[len(names) - dense :]
    return [*_chain(leading, rest=batch), matrix, *_chain(trailing, rest="dense")]


def _uniform(names: Names) -> list[str]:
    """Diagonals that all the matrices of a batch share."""
    *leading, matrix = _stacked("diai", "dense", names)
    diagonals, slots = matrix.split(", ")
    return [diagonals, *leading, slots]


# The levels of a tensor of any dimensions `d`. In torch's layouts, the last `dense` are dense.
_TENSORS: dict[str, Callable[..., list[str]]] = {
    "dense": lambda d: _chain(d, rest="dense"),
    "dense_left": lambda d: _chain(d[::-1], rest="dense"),
    "csf": lambda d: _chain(d, rest="compressed"),
    "coo": _coo,
    "const_jagged": lambda d, offset: _chain(d, "dense", rest=f"const_offset({offset})"),
    "var_jagged": lambda d: _chain(d, "dense", rest="var_offset"),
    "block_vector": lambda d, n: _blocked(d, [n], "compressed"),
    "bsr3": lambda d, m, n, o: _blocked(d, [m, n, o], "dense", "compressed", "compressed"),
    "diai_uniform": _uniform,
    "torch_csr": lambda d, dense=0: _stacked("csr", "batch", d, dense=dense),
    "torch_csc": lambda d, dense=0: _stacked("csc", "batch", d, dense=dense),
    "torch_bsr": lambda d, m, n, dense=0: _stacked("bsr", "batch", d, m, n, dense=dense),
    "torch_bsc": lambda d, m, n, dense=0: _stacked("bsc", "batch", d, m, n, dense=dense),
}
_ONLY_NDIM = {"block_vector": 1, "bsr3": 3}


def expand(text: str, ndim: int | None = None) -> str:
    """The text that a name such as `bsr(4, 4)` stands for, by default for a matrix."""
    call = _CALL.fullmatch(text)
    name = call[1].lower() if call else ""
    if call is None or name not in _MATRICES | _TENSORS:
        raise FormatError(
            f"{text[:80]!r} is neither a format such as `(i, j) -> (i: dense, j: compressed)` "
            f"nor one of the names {', '.join(_MATRICES | _TENSORS)}"
        )
    sizes = [int(size) for size in call[2].split(",")] if call[2] else []
    if name in _TENSORS:
        make, (_, *taken) = _TENSORS[name], signature(_TENSORS[name]).parameters.values()
    else:
        make = partial(_stacked, name, "dense")
        _, _, *taken = signature(_MATRICES[name]).parameters.values()
    wanted = sum(each.default is each.empty for each in taken)
    if not wanted <= len(sizes) <= len(taken):
        usage = f"{name}({', '.join('4' * wanted)})" if wanted else name
        raise FormatError(f"{name} takes {wanted} block sizes, as in `{usage}`")
    names = standard_dimensions(_ONLY_NDIM.get(name, 2) if ndim is None else ndim)
    return f"({', '.join(map(str, names))}) -> ({', '.join(make(names, *sizes))})"
