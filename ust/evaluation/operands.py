"""Users' operands as views and plain arrays, and as much about them as a plan depends on."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ust.codegen.expression import Access, Reduce, accesses, nodes
from ust.formats.dtypes import Array, value_type
from ust.formats.validation import readable
from ust.planner import kept
from ust.planner.formulas.estimates import Skew, skews_of
from ust.planner.formulas.formula import Formula
from ust.planner.formulas.steps import Described
from ust.planner.formulas.terms import Product

from .. import binding, tensor
from ..interop import Library, View, is_sparse, library_of
from ..interop.numpy_arrays import NUMPY
from ..interop.passing import passing_view
from ..interop.transfers import common_device

T = TypeVar("T")
_MOST_PROGRAMS = 64
_SAMPLE = 256  # indices that are compared first, since most patterns differ there already
Held: TypeAlias = View | Array  # a sparse tensor, or a strided array; a number is on the host


@lru_cache(maxsize=1024)
def _reads(formula: Formula) -> tuple[dict[str, bool], bool]:
    """Whether each operand is a number; and whether there is an order of products to choose."""
    parts = [formula.value, *(formula.placement.coordinates if formula.placement else ())]
    found: list[Access] = [each for part in parts for each in accesses(part)]
    names = {each.operand: each.immediate for each in (*found, *filter(None, [formula.like]))}
    sums = (node for node in nodes(formula.value) if isinstance(node, Reduce))
    longest = max((len(Product.of(each.value).parts) for each in sums), default=0)
    varying = {each for each in found if each.indices}
    return names, longest > 2 or (longest > 1 and (len(varying) > 2 or formula.like is not None))


class Operands:
    def __init__(self, formula: Formula, operands: Mapping[str, Any]) -> None:
        names, has_choices = _reads(formula)
        self.held: dict[str, Held] = {}
        self.sparse: list[tuple[str, View]] = []
        self.library: Library = NUMPY
        devices, rank = {}, -1
        for name, is_number in names.items():
            operand = operands[name]
            if is_number:
                self.held[name] = _number(operand)
                continue
            library, is_array = self._hold(name, operand)
            devices[name] = library.device
            # An array's library counts before a tensor's, and any other before NumPy.
            if (own := 2 * is_array + library.row_major) > rank:
                self.library, rank = library, own
        if len(set(devices.values())) > 1:
            common_device(**{f"operand {n}": each for n, each in enumerate(devices.values(), 1)})
        self.needs_skews = has_choices and len(self.sparse) > 1

    def _hold(self, name: str, operand: Any) -> tuple[Library, bool]:
        if type(operand) is np.ndarray:
            self.held[name] = readable(operand)
            return NUMPY, True
        if isinstance(operand, tensor.Tensor) or is_sparse(operand):
            view = (
                operand._current() if isinstance(operand, tensor.Tensor) else passing_view(operand)
            )
            if view.storage.format.is_strided:
                self.held[name] = view.storage.strided
            else:
                self.held[name] = view
                self.sparse.append((name, view))
            return view.library, False
        library = library_of(operand)
        with library.working():
            self.held[name] = readable(library.array(library.native(operand)))
        return library, True

    def key(self) -> tuple[Hashable, ...]:
        """For each operand, the fields of its `Described`."""
        return tuple(
            self._sparse_key(name, each)
            if isinstance(each, View)
            else (None, each.shape, each.dtype)
            for name, each in self.held.items()
        )

    def _sparse_key(self, name: str, view: View) -> Hashable:
        *kind, regular = view.kind
        pattern = next(other for other, its in self.sparse if its is view or alike(its, view))
        return *kind, pattern, regular, _skews(view) if self.needs_skews else ()

    def described(self) -> dict[str, Described]:
        found = {name: Described(*fields) for name, fields in zip(self.held, self.key())}  # type: ignore[misc]
        return {name: each._replace(dtype=value_type(each.dtype)) for name, each in found.items()}


def alike(first: View, second: View) -> bool:
    """Whether two tensors have the same slots. Comparing them takes far less time than a merge."""
    ours, theirs = first.storage, second.storage
    if (ours.val.shape, ours.shape, ours.format) != (theirs.val.shape, theirs.shape, theirs.format):
        return False
    if first.library.device is not None:  # the host would have to wait
        return first.shares_pattern(second)
    if first.sealed and (known := first.known_pattern()) and known is second.known_pattern():
        return True
    for one, other in zip(ours.arrays[-2::-1], theirs.arrays[-2::-1]):
        if one is other:
            continue
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        if one[..., -_SAMPLE:].tobytes() != other[..., -_SAMPLE:].tobytes():
            return False
        if one.shape[-1] > _SAMPLE and not (one == other).all():
            return False
    return True


class Programs:
    """Programs bound to the index arrays of some tensors. None of them outlives the first one's."""

    def __init__(self) -> None:
        self._dense: dict[Hashable, Any] = {}

    def get(self, key: Hashable, views: Sequence[View]) -> Any:
        if not views:
            return self._dense.get(key)
        return _owner(views[0]).programs.get(self._key(key, views))

    def add(self, key: Hashable, views: Sequence[View], program: T) -> T:
        if views:
            return binding.remember(_owner(views[0]), self._key(key, views), program)
        if len(self._dense) >= _MOST_PROGRAMS:
            self._dense.clear()
        _holding.add(self)
        return self._dense.setdefault(key, program)

    def _key(self, key: Hashable, views: Sequence[View]) -> Hashable:
        if len(views) == 1:
            return self, key
        return self, key, *[weakref.ref(_owner(view)) for view in views[1:]]


_holding: weakref.WeakSet[Programs] = weakref.WeakSet()  # those with programs for dense operands


def _forget_dense() -> None:
    for programs in list(_holding):
        programs._dense = {}


kept.on_forget.append(_forget_dense)


def _owner(view: View) -> Any:
    """Who keeps what depends on a tensor's pattern, but not on its values."""
    return view.pattern if view.sealed else view


def _skews(view: View) -> tuple[Skew, ...]:
    known = _owner(view).programs
    if (skews := known.get("skews")) is None:
        skews = known["skews"] = skews_of(view.storage)
    return skews


def _number(value: Any) -> Array:
    number = np.asarray(value)
    if number.ndim:
        raise TypeError(f"expected a number, not an array of shape {number.shape}")
    return number
