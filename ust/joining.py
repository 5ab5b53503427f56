"""Tensors put side by side along an axis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from itertools import accumulate, pairwise
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from ust.codegen.expression import Apply, Coordinate, Expression
from ust.formats.axes import standard_dimensions
from ust.formats.devices import module_of
from ust.formats.dtypes import DType, narrowest_index_type
from ust.formats.format import TensorFormat, as_format
from ust.formats.storage import Storage
from ust.formats.validation import checked_shape, list_levels
from ust.planner.formulas.formula import Formula, Placement
from ust.planner.recycling import empty_of
from ust.planner.segments import SEGMENTED, abreast

from . import calls, functions
from .creation import asarray
from .gradients import wanted
from .interop import View
from .interop.transfers import common_device
from .structure import Numbers, moving, reshape
from .tensor import Tensor
from .tracing import describe, library_for


def concatenate(arrays: Iterable[Any], axis: int | None = 0, *, format: Any = None) -> Any:
    """As in NumPy. The result is sparse if any operand is, with a dense one's nonzeros."""
    given = list(arrays)
    if not given:
        raise ValueError("concatenate needs at least one array")
    if format is None and not any(describe(each).sparse for each in given):
        format = "dense"
    tensors = [_sparse(each if axis is not None else reshape(each, -1)) for each in given]
    storages = [each.parts[0]._current().storage for each in tensors]
    shapes = [each.shape for each in storages]
    axis = normalize_axis_index(axis or 0, len(shapes[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"the shapes {', '.join(map(str, shapes))} differ beside axis {axis}")
    if len({each.device for each in storages}) > 1:
        common_device(**{f"array {n}": each.device for n, each in enumerate(storages)})
    dtype, *others = {each.val.dtype: None for each in storages}
    dtype = reduce(library_for(given).promote, others, dtype) if others else dtype
    *starts, extent = accumulate((shape[axis] for shape in shapes), initial=0)
    shape = checked_shape((*shapes[0][:axis], extent, *shapes[0][axis + 1 :]))
    result = None if wanted(*tensors) else _spliced(tensors, axis, starts, shape, dtype)
    if result is None:
        result = _sum([_moved(each, axis, at, shape, dtype) for each, at in zip(tensors, starts)])
    return result if format is None else functions.positive(result, format=format)


def _moved(x: Tensor, axis: int, start: int, shape: tuple[int, ...], dtype: DType) -> Any:
    formula, numbers = _shifting(axis, start, shape, dtype)
    return calls.evaluate(formula, {"A": x, **numbers})


@lru_cache(maxsize=256)
def _shifting(
    axis: int, start: int, shape: tuple[int, ...], dtype: DType
) -> tuple[Formula, dict[str, Any]]:
    numbers, ndim = Numbers(), len(shape)
    coordinates: list[Expression] = [Coordinate(each) for each in standard_dimensions(ndim)]
    coordinates[axis] = Apply("add", (coordinates[axis], numbers.of(start)))
    return moving(ndim, dtype, Placement(tuple(coordinates), shape, ordered=True)), numbers


def _sum(terms: Sequence[Tensor]) -> Any:
    """In halves, so that no entry is copied more than a logarithmic number of times."""
    half = len(terms) // 2
    return _sum(terms[:half]) + _sum(terms[half:]) if half else terms[0]


def _sparse(array: Any) -> Tensor:
    x = array if isinstance(array, Tensor) else asarray(array)
    return x.convert("coo") if x._view.storage.format.is_strided else x


def _in(x: Tensor, layout: TensorFormat) -> View:
    if type(x) is Tensor and (view := x._current()).storage.format.without_widths == layout:
        return view
    return x.convert(layout)._current()


def _spliced(
    tensors: Sequence[Tensor],
    axis: int,
    starts: Sequence[int],
    shape: tuple[int, ...],
    dtype: DType,
) -> Tensor | None:
    """By copying runs of entries whole, if the first tensor's format allows that."""
    layout = tensors[0]._view.storage.format.canonical
    if layout not in SEGMENTED and (axis or layout != as_format("coo", len(shape))):
        return None
    views = [_in(each, layout) for each in tensors]
    parts, library = [view.storage for view in views], views[0].library
    with library.working():
        if layout not in SEGMENTED:
            result: Storage | None = _chained(parts, starts, shape, dtype)
        elif layout == SEGMENTED[axis]:
            result = _stacked(parts, shape, dtype)
        else:
            result = abreast([each.astype(dtype) for each in parts], starts, shape)
        return None if result is None else Tensor(View.of(result, library, owned=True))


def _stacked(storages: Sequence[Storage], shape: tuple[int, ...], dtype: DType) -> Storage:
    """One's segments after another's."""
    empty, format = empty_of(module_of(storages[0].val)), storages[0].format.canonical
    total = sum(len(each.val) for each in storages)
    index_type = narrowest_index_type(0, max(total + 1, *shape), 32)
    pos = empty(shape[SEGMENTED.index(format)] + 1, index_type)
    crd, val = empty(total, index_type), empty(total, dtype)
    pos[0], segment, start = 0, 1, 0
    for each in storages:
        ends, stop = each.indices[1]["pos"][1:], start + len(each.val)
        _shift(ends, start, pos[segment : segment + len(ends)])
        crd[start:stop], val[start:stop] = each.indices[1]["crd"], each.val
        segment, start = segment + len(ends), stop
    return Storage(format, shape, ({}, {"pos": pos, "crd": crd}), val)


def _chained(
    lists: Sequence[Storage], starts: Sequence[int], shape: tuple[int, ...], dtype: DType
) -> Storage:
    """One list of coordinates after another, each with its first column shifted."""
    module = module_of(lists[0].val)
    val = module.concatenate([each.val for each in lists], dtype=dtype, casting="unsafe")
    columns = module.empty((len(shape), len(val)), narrowest_index_type(0, max(shape), 32))
    ends = pairwise(accumulate((len(each.val) for each in lists), initial=0))
    for each, start, (low, high) in zip(lists, starts, ends):
        for k, level in enumerate(each.indices):
            _shift(level["crd"], 0 if k else start, columns[k, low:high])
    return Storage(lists[0].format.canonical, shape, list_levels(columns), val)


def _shift(source: Any, by: int, target: Any) -> None:
    if by:
        module_of(target).add(source, by, out=target, dtype=target.dtype, casting="unsafe")
    else:
        target[...] = source
