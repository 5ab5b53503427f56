"""A tensor's values as a torch tensor, which is all that autograd sees of it, and back."""

from typing import Any

import torch

from ..interop import View, is_sparse, library_of, torch_dense, view_of
from ..interop.view import Origin
from ..sums import Sum
from ..tensor import Tensor


def as_operand(operand: Any) -> Any:
    """A sparse operand as a `Tensor`, and a dense one that came from torch as torch's."""
    if not isinstance(operand, Tensor):
        return Tensor(view_of(operand)) if is_sparse(operand) else operand
    if isinstance(operand, Sum):
        return operand
    view = operand._current()
    return strided(view) if view.origin and view.storage.format.is_strided else operand


def strided(view: View) -> torch.Tensor:
    format = view.storage.format
    return as_torch(Tensor(view)).permute([format.axes.index(d) for d in format.dimensions])


def as_torch(result: Any) -> torch.Tensor:
    """A dense array, or the stored values of a `Tensor`."""
    if isinstance(result, torch.Tensor):
        return result
    if not isinstance(result, Tensor):
        library = library_of(result)
        return torch_dense.library(library.device).adopt(library.native(result))
    view = result._current()
    if view.origin is not None:
        return view.origin.values()
    return torch_dense.library(view.storage.device).adopt(view.storage.val)


def carrying(slots: View, values: torch.Tensor) -> Tensor:
    """A pattern with values of its shape, whose memory nobody will move."""
    library = torch_dense.library_of(values)
    plain = library.native(values.detach() if values.requires_grad else values)
    view = slots.with_values(library.array(plain), library)
    view.origin = Origin(values)
    return Tensor(view)
