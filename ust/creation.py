"""Ways to make a tensor."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Number
from typing import Any

from ust.formats.devices import device_of
from ust.formats.dtypes import Array, DType
from ust.formats.format import TensorFormat, as_format
from ust.formats.validation import checked_shape, list_levels, validated
from ust.planner.conversions.coding import inspected

from .gradients import paused, wanted
from .interop import View, library_of, view_of
from .interop.numpy_arrays import NumPy
from .interop.transfers import common_device
from .interop.view import Origin
from .products import as_dtype
from .tensor import Tensor


def asarray(
    array: Any,
    format: TensorFormat | str | None = None,
    dtype: Any = None,
    copy: bool | None = None,
) -> Tensor:
    """A tensor over a NumPy, SciPy, CuPy or torch array. It shares the buffers unless it converts.

    As in NumPy, `copy=True` always copies, and `copy=False` raises rather than copy.
    """
    tensor = array if isinstance(array, Tensor) else Tensor(view_of(array))
    shared = tensor is array or (
        tensor._view.shared and not isinstance(array, list | tuple | Number)
    )
    if not shared:  # keep the copy that has just been made, which nothing else can change
        view = tensor._view
        tensor = Tensor(replace(View.of(view.storage, view.library), origin=view.origin))
    if shared and format is None and dtype is None and not copy:
        return tensor
    own, own_type = tensor.format, tensor.dtype
    target = own if format is None else as_format(format, own.ndim)
    dtype = own_type if dtype is None else as_dtype(dtype)
    same = target == own and dtype == own_type
    if same and shared and not copy:
        return tensor
    if copy is False:
        cause = "its arrays cannot be shared as they are" if same else f"it is {own}, {own_type}"
        raise ValueError(f"copy=False, but the array needs a copy: {cause}")
    if same or (target == own and all(part.is_unique for part in own.parts)):
        if wanted(tensor):
            return tensor.with_values(_cast(tensor.values(), dtype))
        return tensor._copied() if same else tensor._cast(dtype)
    return tensor.convert(target if format is not None else own.canonical, dtype)


def _cast(values: Any, dtype: DType) -> Any:
    from .interop.torch_dense import torch_type

    return values.to(torch_type(dtype), copy=True)


def from_coords(
    coords: Any,
    values: Any,
    shape: Iterable[int],
    format: TensorFormat | str = "coo",
    dtype: Any = None,
) -> Tensor:
    """A tensor with `values[n]` at `coords[:, n]`, in any order. Duplicates add up."""
    shape = checked_shape(shape)
    rows, entries = [_array(row) for row in coords], _array(values)
    if not shape or len(rows) != len(shape):
        raise ValueError(
            f"coords must have a row for each dimension of {shape}, and at least one, "
            f"not {len(rows)}"
        )
    if entries.ndim != 1 or any(row.shape != entries.shape for row in rows):
        raise ValueError(
            f"values and each row of coords must be flat and equally long, but values has shape "
            f"{entries.shape} and the rows have {', '.join(str(row.shape) for row in rows)}"
        )
    for d, row in enumerate(rows):
        if row.size and row.dtype.kind not in "iu":
            raise TypeError(f"coords[{d}] must hold integers, not {row.dtype}; cast it with astype")
    library = library_of(values)
    common_device(
        values=library.device, **{f"coords[{d}]": device_of(row) for d, row in enumerate(rows)}
    )
    with library.working():
        storage = validated(as_format("coo", len(shape)), shape, list_levels(rows), entries)
    view = replace(View.of(storage, library), origin=Origin(values) if wanted(values) else None)
    return Tensor(view).convert(format, dtype)


def from_levels(
    format: TensorFormat | str,
    shape: Iterable[int],
    pos: Mapping[int, Any] | None = None,
    crd: Mapping[int, Any] | None = None,
    val: Any = (),
    **others: Mapping[int, Any],
) -> Tensor:
    """A tensor that shares raw arrays, given by the number of their level. They are validated."""
    shape = checked_shape(shape)
    format = as_format(format, len(shape))
    if len(format.parts) > 1:
        raise ValueError(
            f"from_levels takes one chain of levels, not the sum {format}; make a tensor for "
            "each part, add them, and convert the result"
        )
    levels: list[dict[str, Any]] = [{} for _ in format.levels]
    for name, arrays in {"pos": pos, "crd": crd, **others}.items():
        if not isinstance(arrays, Mapping | None):
            raise TypeError(f"{name} maps the number of each level to its array: {{1: array}}")
        for k, array in (arrays or {}).items():
            if k not in range(len(levels)):
                raise ValueError(
                    f"{name} is given for level {k!r}, but {format} has {len(levels)} levels"
                )
            levels[k][name] = _kept(array)
    return Tensor(_view(format, shape, levels, _kept(val)))


def _view(
    format: TensorFormat, shape: tuple[int, ...], levels: list[dict[str, Any]], val: Any
) -> View:
    indices = [{name: _array(array) for name, array in level.items()} for level in levels]
    library = library_of(val)
    places = {
        f"{name}[{k}]": device_of(array)
        for k, level in enumerate(indices)
        for name, array in level.items()
    }
    common_device(val=library.device, **places)
    with library.working():
        view = View.of(inspected(validated(format, shape, indices, _array(val))), library)
    # torch frees a tensor's memory in `share_memory_`, whoever else still points to it.
    given = [val, *(array for level in levels for array in level.values())]
    movable = [view_of(array) for array in given if not isinstance(library_of(array), NumPy)]
    if not movable:
        return view

    origin = view_of(val).origin

    def pin() -> None:
        for each in movable:
            each.pin()

    return replace(
        view,
        unchanged=lambda: all(each.unchanged() for each in (*movable, view)),
        renew=lambda: _view(format, shape, levels, val),
        pin=pin,
        origin=origin and Origin(val, partial(_used, view.storage.val.shape)),
    )


def _used(shape: tuple[int, ...], val: Any) -> Any:
    """What validation keeps of `val`, which may be flat, or have room to spare."""
    if val.shape == shape:
        return val
    return (
        val[: math.prod(shape)].reshape(shape) if val.ndim == 1 else val[tuple(map(slice, shape))]
    )


def _kept(values: Any) -> Any:
    """`values` as an array of its library, so that a list is read only once."""
    return values if hasattr(values, "requires_grad") else library_of(values).native(values)


def _array(values: Any) -> Array:
    library = library_of(values)
    with paused():
        return library.array(library.native(values))
