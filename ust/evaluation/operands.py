"""Users' operands as views and plain arrays, and as much about them as a plan depends on."""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from ust.codegen.expression import Access, Reduce, accesses, nodes
from ust.formats.dtypes import Array, value_type
from ust.formats.validation import readable
from ust.planner.formulas.estimates import Skew, skews_of
from ust.planner.formulas.formula import Formula
from ust.planner.formulas.steps import Described
from ust.planner.formulas.terms import Product

from .. import tensor
from ..interop import Library, View, is_sparse, leading, library_of
from ..interop.numpy_arrays import NUMPY
from ..interop.passing import passing_view
from ..interop.transfers import common_device
from .programs import keeper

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
        libraries = []
        for name, is_number in names.items():
            operand = operands[name]
            if is_number:
                self.held[name] = _number(operand)
            else:
                libraries.append(self._hold(name, operand))
        self.library, devices = leading(libraries), [each.device for each, _ in libraries]
        if len(set(devices)) > 1:
            common_device(**{f"operand {n}": each for n, each in enumerate(devices, 1)})
        self.needs_skews = has_choices and len(self.sparse) > 1

    def _hold(self, name: str, operand: Any) -> tuple[Library, bool]:
        if type(operand) is np.ndarray:
            self.held[name] = readable(operand)
            return NUMPY, True
        if isinstance(operand, tensor.Tensor) or is_sparse(operand):
            is_ours = isinstance(operand, tensor.Tensor)
            view = operand._current() if is_ours else passing_view(operand)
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


def _skews(view: View) -> tuple[Skew, ...]:
    known = keeper(view).programs
    if (skews := known.get("skews")) is None:
        skews = known["skews"] = skews_of(view.storage)
    return skews


def _number(value: Any) -> Array:
    number = np.asarray(value)
    if number.ndim:
        raise TypeError(f"expected a number, not an array of shape {number.shape}")
    return number
