"""The arguments of a call: arrays and constants, in tuples, lists and dictionaries."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from ust.codegen.tracing.symbols import Symbol

from .. import tracing
from ..interop import View, is_sparse, is_spmatrix, view_of
from ..interop.pattern import Pattern
from ..tensor import Tensor
from .surroundings import IMMUTABLE, is_constant

_CONTAINERS = (tuple, list, dict)
_array_types: set[type] = set()  # those met so far, which saves asking each library


class Arguments:
    """`signature` has all but the distinct `arrays`, and the `opaque` objects of other kinds."""

    __slots__ = ("arrays", "keywords", "opaque", "positional", "signature")

    def __init__(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.positional, self.keywords = positional, keywords
        self.arrays: list[Any] = []
        self.opaque: list[Any] = []
        self.signature = self._signature((positional, keywords) if keywords else positional)

    def passed_to(self, function: Callable[..., Any], substitutes: Sequence[Any]) -> Any:
        """The function's results, with something else for each array."""
        new = dict(zip(map(id, self.arrays), substitutes))
        positional, keywords = mapped((self.positional, self.keywords), lambda x: new.get(id(x), x))
        return function(*positional, **keywords)

    def labels(self, function: Any) -> list[str | None]:
        """The name that the function gives to each array, for the report."""
        function, names = getattr(function, "forward", function), {}
        if isinstance(function, FunctionType | MethodType):
            bound = inspect.signature(function).bind_partial(*self.positional, **self.keywords)
            names = {id(each): label for label, each in leaves(dict(bound.arguments))}
        return [names.get(id(each)) for each in self.arrays]

    def _signature(self, value: Any) -> Any:
        if type(value) not in _array_types or is_scalar(value):
            if _is_container(value):
                parts = value.values() if (is_named := isinstance(value, dict)) else value
                return type(value), is_named and tuple(value), *map(self._signature, parts)
            if isinstance(value, IMMUTABLE) or (isinstance(value, type) and is_constant(value)):
                return type(value), repr(value)
            if isinstance(value, Symbol) or not tracing.is_array(value):
                self.opaque.append(value)
                return None
            _array_types.add(type(value))
        for n, each in enumerate(self.arrays):
            if each is value:
                return n
        self.arrays.append(value)
        return len(self.arrays) - 1


class _Kept(NamedTuple):
    array: Any
    tensor: Tensor
    view: View
    pattern: Pattern  # a copy of the indices, which were valid

    def serves(self, array: Any) -> bool:
        if array is not self.array or not self.view.unchanged():
            return False
        with self.view.library.working():
            return self.pattern.matches(self.view.storage)


class Views:
    """Tensors for other libraries' sparse arrays, kept so that plans stay bound to them.

    Each call compares the indices with a copy, since they may have been written by hand.
    """

    def __init__(self) -> None:
        self._kept: dict[int, _Kept] = {}

    def operands(self, arrays: Sequence[Any]) -> list[Any]:
        return [x if type(x) is np.ndarray else self._operand(n, x) for n, x in enumerate(arrays)]

    def _operand(self, place: int, array: Any) -> Any:
        if isinstance(array, Tensor) or not is_sparse(array):
            return array
        if (kept := self._kept.get(place)) and kept.serves(array):
            return kept.tensor
        if is_spmatrix(array):
            raise TypeError(
                f"`*` is a matrix product for a {type(array).__name__}, but elementwise in a "
                "superoptimized function; pass `ust.asarray(matrix)` or a SciPy sparse array"
            )
        tensor = Tensor(view := view_of(array))
        if view.shared:
            self._kept[place] = _Kept(array, tensor, view, view.pattern)
        return tensor


def is_scalar(value: Any) -> bool:
    return type(value) is np.ndarray and not value.ndim


def _is_container(value: Any) -> bool:
    return type(value) in _CONTAINERS or (isinstance(value, tuple) and hasattr(value, "_make"))


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """The same containers, with a function of each leaf."""
    if not _is_container(value):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(each, function) for key, each in value.items()}
    return getattr(value, "_make", type(value))(mapped(each, function) for each in value)


def leaves(value: Any, label: str = "") -> Iterator[tuple[str, Any]]:
    """Each with the keys that lead to it."""
    if not _is_container(value):
        yield label, value
        return
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(each, f"{label}.{key}" if label else str(key))
