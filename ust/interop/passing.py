"""Views of another library's sparse arrays that last for one call."""

from typing import Any

from ust.formats.format import as_format
from ust.planner.inspection import quickly_validated

from . import library_of, matrices, view_of
from .numpy_arrays import NUMPY
from .threads import follow_torch
from .view import View

_TORCH_LAYOUTS = {
    "torch.sparse_csr": (as_format("csr", 2), "crow_indices", "col_indices"),
    "torch.sparse_csc": (as_format("csc", 2), "ccol_indices", "row_indices"),
}


class Passing(View):
    """Nothing that is kept for it would be used again."""


def passing_view(array: Any) -> View:
    """The commonest layouts skip all that a lasting view needs in order to follow its source."""
    is_scipy = type(array).__module__.startswith("scipy.")
    follow_torch(NUMPY if is_scipy else None)
    if is_scipy and array.format in ("csr", "csc", "coo"):
        storage = matrices.storage_of(array, quickly_validated)
        return Passing(storage, NUMPY, _within_one_call, lambda: view_of(array))
    layout = _TORCH_LAYOUTS.get(str(getattr(array, "layout", None)))
    if layout is None or array.ndim != 2 or not array.is_cpu or array.requires_grad:
        return Passing(**vars(view_of(array)))
    library, (format, *names) = library_of(array), layout
    parts = (getattr(array, name)() for name in (*names, "values"))
    pos, crd, val = (library.array(library.native(part)) for part in parts)
    storage = quickly_validated(format, array.shape, [{}, {"pos": pos, "crd": crd}], val)
    return Passing(storage, library, _within_one_call, lambda: view_of(array))


def _within_one_call() -> bool:
    return True
