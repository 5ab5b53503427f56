"""nvmath-python's sparse tensors as views, and back.

nvmath has no call that builds a tensor from arrays, so an export fills in private attributes.
"""

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from nvmath.internal.tensor_wrapper import wrap_operand
from nvmath.sparse import ust as nv
from nvmath.sparse._internal.common_utils import wrap_sparse_operand

from ust.formats import levels
from ust.formats.axes import Difference, Quotient, Remainder, Sum
from ust.formats.devices import module_of
from ust.formats.dtypes import INT64, Array, DType
from ust.formats.format import TensorFormat, as_format
from ust.formats.storage import Storage, level_bounds
from ust.formats.validation import validated
from ust.planner.conversions.coding import inspected
from ust.planner.conversions.conversion import convert

from . import view_of
from .library import Library
from .numpy_arrays import NUMPY
from .view import View, never, shares_all

_INT32 = np.dtype(np.int32)
_OPERATORS = {
    Sum: operator.add,
    Difference: operator.sub,
    Quotient: operator.floordiv,
    Remainder: operator.mod,
}
# nvmath's name for each level type that it has, and the field that holds its argument.
_LEVELS: dict[type, tuple[str, str | None]] = {
    levels.Dense: ("DENSE", None),
    levels.Batch: ("BATCH", None),
    levels.Compressed: ("COMPRESSED", None),
    levels.Singleton: ("SINGLETON", None),
    levels.Range: ("RANGE", "elastic"),
    levels.CompactRange: ("RANGE", "elastic"),
    levels.Delta: ("DELTA", "bits"),
    levels.Structured: ("STRUCTURED", "n"),
    levels.ConstOffset: ("CONST_OFFSET", "offset"),
    levels.VarOffset: ("VAR_OFFSET", None),
}


def view(tensor: Any) -> View:
    if tensor._val is None:
        raise ValueError("the nvmath tensor has no arrays; make it with `from_package`")
    format, stamp = as_format(tensor.tensor_format, len(tensor.extents)), _stamp(tensor)
    parts = {place: view_of(array) for place, array in _arrays(tensor).items()}
    values = view_of(tensor.val)
    indices = [
        {name: part.storage.val for (name, at), part in parts.items() if at == k}
        for k in range(len(format.levels))
    ]
    if tensor._binary_metadata is not None:
        format, indices[1]["crd"] = _packed(format, indices[1].get("crd"))
    sources = [values, *parts.values()]
    with values.library.working():
        shared = not _repair(format, indices) and all(source.shared for source in sources)
        storage = inspected(validated(format, tensor.extents, indices, values.storage.val))
        storage = storage if shared else storage.map(lambda array: array.copy())
    own = View.of(storage, values.library)

    def unchanged() -> bool:
        same = all(map(operator.is_, _stamp(tensor), stamp))
        return same and all(each.unchanged() for each in (*sources, own))

    def pin() -> None:
        for source in sources:
            source.pin()

    return View(
        storage, values.library, unchanged if shared else never, lambda: view(tensor), shared, pin
    )


def _arrays(tensor: Any) -> dict[tuple[str, int], Any]:
    places = ((name, k) for k in range(tensor.num_levels) for name in ("pos", "crd"))
    found = {(name, k): getattr(tensor, name)(k) for name, k in places}
    return {place: array for place, array in found.items() if array is not None}


def _stamp(tensor: Any) -> list[Any]:
    """Objects that stay the same for as long as the tensor's pattern does."""
    # `copy_` overwrites the index arrays in place, and its only trace is that it resets this
    # attribute. To nvmath an empty list there means the same as None: that no kernel is set.
    if tensor._grid_iter is None:
        tensor._grid_iter = []
    return [tensor._grid_iter, tensor.val, *_arrays(tensor).values()]


def _repair(format: TensorFormat, indices: list[dict[str, Array]]) -> bool:
    """Replace the `pos` arrays that nvmath's conversion gets wrong, and say if there were any.

    It leaves out the 0 of a level without parents. In a jagged level above another, it ends the
    empty runs before the first entry at -1.
    """
    repaired = False
    for k, (level, arrays) in enumerate(zip(format.levels, indices)):
        pos = arrays.get("pos")
        if pos is None or level.full:
            continue
        module = module_of(pos)
        if not pos.size:
            arrays["pos"] = module.zeros(1, pos.dtype)
        elif level.consecutive and k + 1 < format.tail and pos.size > 1 and int(pos[1]) == -1:
            arrays["pos"] = module.where(pos == -1, 0, pos)
        repaired |= arrays["pos"] is not pos
    return repaired


def _packed(format: TensorFormat, crd: Array | None) -> tuple[TensorFormat, Array]:
    """`binary=True` packs gaps into the front of `crd`, lowest bits first, as ours are in bytes."""
    level = format.levels[1]
    if crd is None or not isinstance(level, levels.Delta):
        raise TypeError(
            "a binary 2:4 tensor is in a layout that only cuSPARSELt reads; "
            "convert its source again without `binary=True`"
        )
    if level.bits >= 8:
        return format, crd.view(f"uint{level.bits}")
    return format.with_levels([format.levels[0], replace(level, packed=True)]), crd.view(np.uint8)


def export(storage: Storage, library: Library) -> Any:
    """An nvmath tensor over `library`'s arrays, which are all the storage's own or all copies."""
    if not all(storage.shape):
        raise ValueError(f"nvmath has no tensor with an empty axis, as in shape {storage.shape}")
    if storage.format.is_strided:
        values = storage.strided
        dense = storage.val.flags.c_contiguous or storage.val.flags.f_contiguous
        return nv.Tensor.from_package(library.adopt(values if dense else values.copy()))
    storage = _nearest(storage)
    index_type = _index_type(storage)
    indices, val = _shared_or_copied(storage, index_type, library)
    tensor = nv.Tensor(
        storage.shape,
        tensor_format=_their_format(storage.format.canonical),
        index_type=index_type.name,
        dtype=val.dtype.name,
    )
    for (name, k), array in indices.items():
        getattr(tensor, f"_{name}")[k] = wrap_operand(library.adopt(array))
    tensor._val = wrap_operand(library.adopt(val))
    tensor._wrapped_operand = wrap_sparse_operand(tensor)
    return tensor


def _nearest(storage: Storage) -> Storage:
    """The tensor in a layout that nvmath has, sorted and unique, converted only if it has to be."""
    format, shape = storage.format, storage.shape
    target = format.canonical
    # Only one of nvmath's kernels reads packed gaps.
    target = target.with_levels(
        [
            replace(each, packed=False) if type(each) is levels.Delta else each
            for each in target.levels
        ]
    )
    blocks = (axis for axis in format.axes if isinstance(axis, Remainder))
    ragged = any(storage.intervals[axis.whole][1] % axis.divisor for axis in blocks)
    if ragged or _their_format(target) is None:
        target = as_format("csr" if len(shape) == 2 else "coo", len(shape))
    if format.without_widths == target and storage.bounds == list(level_bounds(format, shape)):
        return storage
    return convert(storage, target, storage.val.dtype)


def _index_type(storage: Storage) -> DType:
    """nvmath has one signed type for all of a tensor's index arrays."""
    arrays = [array for level in storage.indices for array in level.values()]
    wide = any(array.itemsize == 8 for array in arrays)
    largest = max(sum(storage.shape), storage.val.size, *(array.size for array in arrays), 0)
    return INT64 if wide or largest >= 2**31 else _INT32


def _shared_or_copied(
    storage: Storage, index_type: DType, library: Library
) -> tuple[dict[tuple[str, int], Array], Array]:
    contiguous = module_of(storage.val).ascontiguousarray
    indices = {
        (name, k): contiguous(
            array.view(index_type)
            if array.itemsize == index_type.itemsize
            else array.astype(index_type)
        )
        for k, level in enumerate(storage.indices)
        for name, array in level.items()
    }
    val = contiguous(storage.val).reshape(-1)
    # The root's `pos` is only a count, which most sources do not store.
    arrays = [val, *(array for place, array in indices.items() if place != ("pos", 0))]
    on_host = storage.device is None
    writable = not on_host or library is NUMPY or all(array.flags.writeable for array in arrays)
    if not (writable and shares_all(storage.arrays, arrays)):
        return {place: array.copy() for place, array in indices.items()}, val.copy()
    if library is NUMPY:
        for array in indices.values():
            array.flags.writeable = False  # or `copy_` would change a validated pattern unseen
    return indices, val


@lru_cache(maxsize=256)
def _their_format(format: TensorFormat) -> Any:
    """None if nvmath cannot express it."""
    for named in _named_formats(format):
        if as_format(named, named.num_dimensions) == format:
            return named
    if not all(type(level) in _LEVELS for level in format.levels):
        return None
    dimensions = {d: nv.Dimension(dimension_name=d.name) for d in format.dimensions}

    def axis(ours: Any) -> Any:
        if type(ours) not in _OPERATORS:
            return dimensions.get(ours, ours)  # or else a divisor
        terms = (ours.whole, ours.divisor) if hasattr(ours, "whole") else (ours.left, ours.right)
        return _OPERATORS[type(ours)](*map(axis, terms))

    chain = {axis(ours): _their_level(level) for ours, level in zip(format.axes, format.levels)}
    try:
        return nv.TensorFormat(list(dimensions.values()), chain, name=str(format))
    except TypeError:
        return None


def _their_level(level: levels.Level) -> Any:
    name, argument = _LEVELS[type(level)]
    if argument is not None:
        return nv.LevelFormat[name], getattr(level, argument)
    return (
        nv.LevelFormat[name] if level.unique else (nv.LevelFormat[name], nv.LevelProperty.NONUNIQUE)
    )


def _named_formats(format: TensorFormat) -> Iterator[Any]:
    """Those that the format might be. nvmath chooses cuSPARSE and its own kernels by name."""
    named, ndim = nv.NamedFormats, format.ndim
    yield from (each for each in vars(named).values() if isinstance(each, nv.TensorFormat))
    yield from (named.COOd(ndim), named.CSFd(ndim))
    if format.head and ndim == format.head + 2:
        yield from (named.CSRd(format.head), named.CSCd(format.head))
    sizes = {axis.whole: axis.divisor for axis in format.axes if isinstance(axis, Remainder)}
    block, last = tuple(sizes[d] for d in format.dimensions if d in sizes), format.levels[-1]
    if len(block) == 2 and ndim == 2:
        makers = (named.BSRRight, named.BSRLeft, named.BSCRight, named.BSCLeft)
        yield from (make(block) for make in makers)
    if len(block) == 2 and format.head:
        yield from (make(block, format.head) for make in (named.BSRRightd, named.BSCRightd))
    if isinstance(last, levels.Delta):
        yield named.DELTA(last.bits)
    if isinstance(last, levels.Structured) and len(block) == 1 and last.n <= block[0]:
        yield named.Structured(last.n, *block)
