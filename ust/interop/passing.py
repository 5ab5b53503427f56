"""Views of another library's sparse arrays that last for one call.

Each call validates them anew, since their owner may have written anything to them. The commonest
layouts skip all that a lasting view needs in order to follow its source.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeAlias

from ust.formats.format import TensorFormat
from ust.formats.storage import Storage
from ust.formats.validation import whole_root
from ust.planner.inspection import FAULTY, MOST_ENTRIES, survey_for
from ust.planner.kept import Kept
from ust.planner.portable import kind_of, rounded_up

from . import view_of
from .library import Library
from .view import View, always

# All that a kernel needs to know of some arrays; how many entries they have; and their memories.
_Reading: TypeAlias = tuple[tuple[Any, ...], int, Sequence[Any]] | None


@dataclass(eq=False)
class Verdict:
    """What validation makes of all arrays that have equal layouts and equal facts."""

    format: TensorFormat
    library: Library
    kind: Hashable | None  # of portable programs
    programs: dict[Hashable, Any] = field(default_factory=dict)  # that serve all such arrays


class Passing(View):
    """Nothing that is kept for it would be used again."""

    verdict: Verdict | None = None


# With the memories of the index arrays and the values, good while the source is left alone.
Inspected: TypeAlias = tuple[Verdict, Sequence[Any]]
_Survey: TypeAlias = tuple[Callable[[int, Sequence[Any]], int] | None, dict[int, Verdict]]
_surveys: Kept[_Survey] = Kept()


def inspected(array: Any) -> Inspected | None:
    """None if it is no sparse array in a common layout, or has a fault for validation to name."""
    read = _reader_for(type(array))  # type: ignore[arg-type]
    if not (reading := read and read(array)) or not 0 < reading[1] <= MOST_ENTRIES:
        return None
    layout, count, memories = reading
    key = layout, rounded_up(count)
    survey, verdicts = _surveys.get(key) or _surveys.add(key, (_survey(array, memories), {}))
    if survey is None or (facts := survey(count, memories[:-1])) & FAULTY:
        return None
    if (verdict := verdicts.get(facts)) is None:
        view = view_of(array)
        verdict = verdicts[facts] = Verdict(
            view.storage.format, view.library, kind_of(view.storage, passing=True)
        )
    return verdict, memories


def passing_view(array: Any, found: Inspected | None = None) -> View:
    if (found := found or inspected(array)) is None:
        return Passing(**vars(view_of(array)))
    verdict, memories = found
    library, format = verdict.library, verdict.format
    if isinstance(memories[0], int):
        memories = [library.array(part) for part in _torch_parts(array)]
    pos, crd, *others, val = memories
    listed = {"pos": pos, "crd": crd}, *[{"crd": column} for column in others]
    indices: Any = ({},) * (len(format.levels) - len(listed)) + listed
    storage = Storage(format, tuple(array.shape), indices, val)
    view = Passing(storage, library, always, partial(view_of, array))
    view.verdict = verdict
    return view


def _survey(array: Any, memories: Sequence[Any]) -> Callable[[int, Sequence[Any]], int] | None:
    view = view_of(array)
    for each, given in zip(view.storage.arrays, memories):
        if each.ndim != 1 or each.dtype != getattr(given, "dtype", each.dtype):  # swapped bytes
            return None
    with view.library.working():
        return survey_for(view.storage)


def _read_compressed(matrix: Any) -> _Reading:
    pos, crd, val = arrays = matrix.indptr, matrix.indices, matrix.data
    if not (pos.flags.carray and crd.flags.carray and val.flags.carray) or crd.shape != val.shape:
        return None
    layout = type(matrix), matrix.shape, pos.shape, pos.dtype, crd.dtype, val.dtype, val.ndim
    return layout, len(val), arrays


def _read_listed(matrix: Any) -> _Reading:
    columns, val, types = matrix.coords, matrix.data, []
    for each in (*columns, val):
        if not each.flags.carray or each.shape != val.shape:
            return None
        types.append(each.dtype)
    layout = matrix.shape, val.ndim, *types
    return layout, len(val), (whole_root(val)["pos"], *columns, val)


def _read_torch(tensor: Any) -> _Reading:
    torch, layout = sys.modules["torch"], tensor.layout
    if layout is not torch.sparse_csr and layout is not torch.sparse_csc:
        return None
    if not tensor.is_cpu or tensor.requires_grad:
        return None
    pos, crd, val = _torch_parts(tensor)
    if not (pos.is_contiguous() and crd.is_contiguous() and val.is_contiguous()):
        return None
    if val.is_conj() or val.is_neg() or crd.shape != val.shape:
        return None
    kind = layout, tensor.shape, pos.shape, pos.dtype, crd.dtype, val.dtype
    return kind, val.numel(), (pos.data_ptr(), crd.data_ptr(), val.data_ptr())


def _torch_parts(tensor: Any) -> tuple[Any, Any, Any]:
    if tensor.layout is sys.modules["torch"].sparse_csr:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


_READERS: dict[str, Callable[[Any], _Reading]] = {
    "csr": _read_compressed,
    "csc": _read_compressed,
    "coo": _read_listed,
}


@lru_cache(maxsize=256)
def _reader_for(kind: type) -> Callable[[Any], _Reading] | None:
    """None for a subclass, which may keep its arrays in another way."""
    if kind.__module__.startswith("scipy.sparse"):
        return _READERS.get(kind.__name__.partition("_")[0])
    return _read_torch if kind is getattr(sys.modules.get("torch"), "Tensor", None) else None
