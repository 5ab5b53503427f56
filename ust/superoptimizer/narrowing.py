"""16-bit coordinates for large patterns that ust owns, since their products wait for memory."""

from dataclasses import replace

from ust.formats.format import TensorFormat
from ust.formats.storage import Storage

from ..evaluation.programs import keeper
from ..interop import View
from ..tensor import Tensor

_BITS = 16
_LEAST_ENTRIES = 2**20  # fewer stay near the core


def narrowed(tensor: Tensor) -> Tensor:
    """The same values, in the same memory. The copy of the indices lives as long as the pattern."""
    view = tensor._current()
    val = view.storage.val
    if val.size < _LEAST_ENTRIES or not view.owned or view.storage.device is not None:
        return tensor
    kept = keeper(view).programs
    if "narrowed" not in kept:
        format = _narrow_format(view.storage)
        kept["narrowed"] = format and tensor.convert(format)._current().bare()
    bare: View | None = kept.get("narrowed")
    return Tensor(bare.with_values(val)) if bare else tensor


def _narrow_format(storage: Storage) -> TensorFormat | None:
    """If there is one with the same slots in the same order."""
    format, coordinates = storage.format, storage.indices[-1].get("crd")
    if not (format.is_flat and format == format.sorted) or coordinates is None:
        return None
    origin, size = storage.bounds[-1]
    if origin or size > 2**_BITS or 8 * coordinates.itemsize <= _BITS:
        return None
    *outer, last = format.levels
    return format.with_levels((*outer, replace(last, crd_bits=_BITS)))
