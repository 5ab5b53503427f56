"""Where a step keeps the programs that it has bound."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from ust.planner import kept

from .. import binding
from ..interop import View

T = TypeVar("T")
_MOST_PROGRAMS = 64


class Programs:
    """Programs bound to the index arrays of some tensors. None of them outlives the first one's."""

    def __init__(self) -> None:
        self._dense: dict[Hashable, Any] = {}

    def get(self, key: Hashable, views: Sequence[View]) -> Any:
        if not views:
            return self._dense.get(key)
        return keeper(views[0]).programs.get(self._key(key, views))

    def add(self, key: Hashable, views: Sequence[View], program: T) -> T:
        if views:
            return binding.remember(keeper(views[0]), self._key(key, views), program)
        if len(self._dense) >= _MOST_PROGRAMS:
            self._dense.clear()
        _holding.add(self)
        return self._dense.setdefault(key, program)

    def _key(self, key: Hashable, views: Sequence[View]) -> Hashable:
        if len(views) == 1:
            return self, key
        return self, key, *[weakref.ref(keeper(view)) for view in views[1:]]


_holding: weakref.WeakSet[Programs] = weakref.WeakSet()  # those with programs for dense operands


def _forget_dense() -> None:
    for programs in list(_holding):
        programs._dense = {}


kept.on_forget.append(_forget_dense)


def keeper(view: View) -> Any:
    """Who keeps what depends on a tensor's pattern, but not on its values."""
    return view.pattern if view.sealed else view
