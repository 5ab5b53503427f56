"""torch's tensors of every layout as views, and back."""

from collections.abc import Hashable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from ust.formats.axes import Axis, Remainder, standard_dimensions
from ust.formats.devices import module_of
from ust.formats.dtypes import INT64, Array
from ust.formats.format import TensorFormat, build
from ust.formats.levels import Batch, Compressed, Dense, Level, Singleton
from ust.formats.storage import Storage
from ust.formats.validation import validated, whole_root
from ust.planner import memory
from ust.planner.conversions.conversion import convert

from ..gradients import wanted
from .torch_dense import check_transforms, library, library_of
from .view import Origin, View, in_layout, never, shares_all

_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


def view(tensor: torch.Tensor) -> View:
    check_transforms()
    owner, stamp = library_of(tensor), _stamp(tensor)
    parts = _parts(tensor)
    plain = [owner.native(part) for part in parts]
    with owner.working():
        *indices, values = map(owner.array, plain)
        if tensor.layout == torch.strided:
            storage = Storage.dense(values)
        elif tensor.layout == torch.sparse_coo and not tensor.sparse_dim():
            storage, plain = Storage.dense(values.sum(axis=0, dtype=values.dtype)[...]), []
        else:
            storage = _sparse(tensor, indices, values)
    shared = list(map(id, plain)) == list(map(id, parts))

    def pin() -> None:
        for part in plain:
            owner.pin(part)

    unchanged = (lambda: _stamp(tensor) == stamp) if shared else never
    return View(
        storage, owner, unchanged, lambda: view(tensor), shared, pin, origin=_origin(tensor)
    )


def _parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The index tensors, then the values."""
    layout, tensor = tensor.layout, tensor.detach() if tensor.requires_grad else tensor
    if layout == torch.strided:
        return [tensor]
    if layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if layout in _BY_ROWS:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    raise TypeError(f"the layout {layout} is not supported; call `.to_dense()`")


def _origin(tensor: torch.Tensor) -> Origin:
    if tensor.layout == torch.strided:
        return Origin(tensor)
    if tensor.is_sparse:
        return Origin(tensor, _listed_values)
    # torch can add two gradients in no compressed layout but plain CSR, so all uses share a node.
    shared = cache(_CompressedValues.apply)
    return Origin(tensor, lambda own: shared(own) if wanted(own) else own.values())


def _listed_values(tensor: torch.Tensor) -> torch.Tensor:
    """Of a COO tensor, differentiably."""
    if not tensor.sparse_dim():
        return tensor.to_dense()
    if not tensor.is_coalesced():
        return _UncoalescedValues.apply(tensor)  # type: ignore[no-untyped-call]
    return tensor.values()


class _CompressedValues(torch.autograd.Function):
    """Unlike `Tensor.values`, it saves nothing that a backward pass would free."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        *ctx.indices, values = _parts(tensor)
        ctx.options = {"size": tensor.shape, "layout": tensor.layout, "check_invariants": False}
        return values.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> torch.Tensor:
        pos, crd = ctx.indices
        return torch.sparse_compressed_tensor(pos, crd, cotangent.contiguous(), **ctx.options)


class _UncoalescedValues(torch.autograd.Function):
    """Each duplicate has the gradient of its coordinates, which torch would add up."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.indices, ctx.shape = tensor._indices(), tensor.shape
        return tensor._values().detach()

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> torch.Tensor:
        sparse = partial(torch.sparse_coo_tensor, size=ctx.shape, check_invariants=False)
        total, count = (
            sparse(ctx.indices, each).coalesce() for each in (cotangent, torch.ones_like(cotangent))
        )
        return sparse(total.indices(), total.values() / count.values(), is_coalesced=True)


def _stamp(tensor: torch.Tensor) -> Hashable:
    if tensor.layout == torch.strided and tensor.is_floating_point():  # it holds no indices
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    version = 0 if tensor.is_inference() else tensor._version
    places = [(part.data_ptr(), part.dtype, part.shape, part.stride()) for part in _parts(tensor)]
    return version, tensor.shape, *places


def _sparse(tensor: torch.Tensor, indices: list[Array], values: Array) -> Storage:
    dense = tensor.dense_dim()
    if tensor.layout == torch.sparse_coo:
        first, *rest = indices[0]
        levels = [whole_root(first), *({"crd": row} for row in rest)]
        format = _format(tensor.layout, tensor.ndim, dense, ())
    else:
        batches = indices[0].ndim - 1
        levels = [*[{}] * (batches + 1), {"pos": indices[0], "crd": indices[1]}]
        format = _format(
            tensor.layout, tensor.ndim, dense, values.shape[batches + 1 : values.ndim - dense]
        )
    return validated(
        format, tensor.shape, levels + [{}] * (len(format.levels) - len(levels)), values
    )


def _format(layout: torch.layout, ndim: int, dense: int, block: tuple[int, ...]) -> TensorFormat:
    """The format of a torch layout with `dense` trailing dense dimensions."""
    dimensions = standard_dimensions(ndim)
    sparse = dimensions[: ndim - dense]
    chain: list[tuple[Axis, Level]]
    if layout == torch.sparse_coo:
        chain = [
            (sparse[0], Compressed(unique=len(sparse) == 1)),
            *((d, Singleton()) for d in sparse[1:]),
        ]
    else:
        matrix = sparse[-2:]
        axes: list[Axis] = [d // size for d, size in zip(matrix, block)] or list(matrix)
        chain = [(d, Batch()) for d in sparse[:-2]]
        chain += zip(axes if layout in _BY_ROWS else axes[::-1], (Dense(), Compressed()))
        chain += [(d % size, Dense()) for d, size in zip(matrix, block)]
    return build(dimensions, (*chain, *((d, Dense()) for d in dimensions[ndim - dense :])))


def export(storage: Storage) -> torch.Tensor:
    if not storage.format.is_sparse:
        return _tensors([storage.strided], storage)[0]
    layout, storage = _nearest(storage)
    if layout == torch.sparse_coo:
        coordinates = _stacked([level["crd"] for level in storage.indices if level])
        indices, val = _tensors([coordinates, storage.val], storage)
        return torch.sparse_coo_tensor(
            indices, val, storage.shape, is_coalesced=_is_coalesced(storage), check_invariants=False
        )
    pos, crd, val = _tensors(_compressed_arrays(storage, layout), storage)
    return torch.sparse_compressed_tensor(
        pos, crd, val, storage.shape, layout=layout, check_invariants=False
    )


def _nearest(storage: Storage) -> tuple[torch.layout, Storage]:
    """The tensor in one of torch's layouts, converted only if it has to be."""
    candidates = list(_candidates(storage))
    for layout, format in candidates:
        if same := in_layout(storage, format):
            # torch's compressed layouts must be sorted and unique.
            if layout == torch.sparse_coo or _is_coalesced(same):
                return layout, same
            break
    else:
        layout, format = candidates[0]
    return layout, convert(storage, format, storage.val.dtype)


def _is_coalesced(storage: Storage) -> bool:
    return storage.format.without_widths == storage.format.canonical


def _compressed_arrays(storage: Storage, layout: torch.layout) -> list[Array]:
    """torch wants one index type and contiguous arrays, though a block may be column-major."""
    indices, val = storage.indices[storage.format.tail - 1], storage.val
    contiguous = module_of(val).ascontiguousarray
    narrow = all(np.can_cast(array.dtype, np.int32) for array in indices.values())
    dtype = np.int32 if narrow else np.int64
    ends_in_blocks = layout in _BLOCKED and val.ndim == indices["pos"].ndim + 2
    if not (ends_in_blocks and val.swapaxes(-1, -2).flags.c_contiguous):
        val = contiguous(val)
    return [*(contiguous(indices[name], dtype) for name in ("pos", "crd")), val]


def _candidates(storage: Storage) -> Iterator[tuple[torch.layout, TensorFormat]]:
    """torch's layouts that the storage might be in, the one to convert to first."""
    format, ndim = storage.format, len(storage.shape)
    nearest = torch.sparse_csr if ndim == 2 else torch.sparse_coo
    yield nearest, _format(nearest, ndim, 0, ())
    dense = sum(axis in format.dimensions for axis in format.axes[format.tail :])
    yield torch.sparse_coo, _format(torch.sparse_coo, ndim, min(dense, ndim - 1), ())
    if ndim - dense >= 2:
        sizes = {axis.whole: axis.divisor for axis in format.axes if isinstance(axis, Remainder)}
        block = tuple(sizes.get(d, 1) for d in format.dimensions[ndim - dense - 2 : ndim - dense])
        for layout in (torch.sparse_csr, torch.sparse_csc):
            yield layout, _format(layout, ndim, dense, ())
        for layout in () if storage.type.overhanging else _BLOCKED:
            yield layout, _format(layout, ndim, dense, block)


def _stacked(rows: list[Array]) -> Array:
    """The rows as one int64 matrix: the one that they came from, if there is one."""
    module, whole = module_of(rows[0]), rows[0].base

    def place(row: Array) -> Hashable:
        return memory.address(row), row.dtype, row.strides

    shape = len(rows), len(rows[0])
    if isinstance(whole, module.ndarray) and whole.itemsize == 8 and whole.shape == shape:
        whole = whole.view(INT64)
        if list(map(place, rows)) == list(map(place, whole)):
            return whole
    return module.stack([row.astype(INT64, copy=False) for row in rows])


def _tensors(arrays: list[Array], storage: Storage) -> list[torch.Tensor]:
    """Tensors that all share the storage's arrays, or all do not."""
    writable = storage.device is not None or all(array.flags.writeable for array in arrays)
    forwards = all(min(array.strides, default=0) >= 0 for array in arrays)
    share = writable and forwards and shares_all(storage.arrays, arrays)
    return [library(storage.device).adopt(array if share else array.copy()) for array in arrays]
