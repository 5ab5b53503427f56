"""A pattern with values that belong to someone else, who may update them at any time."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ust.formats.storage import Storage

from . import is_sparse, view_of
from .transfers import common_device
from .view import Origin, View


def checked(values: Any, like: Storage, shapes: tuple[tuple[int, ...], ...]) -> View:
    """A view of a dense array on the device of `like`, in one of these shapes."""
    if is_sparse(values):
        raise TypeError("the values must be a dense array, with an element for each stored value")
    return _fitting(view_of(values), like, shapes)


def _fitting(values: View, like: Storage, shapes: tuple[tuple[int, ...], ...]) -> View:
    common_device(**{"the tensor": like.device, "the array of values": values.storage.device})
    if values.storage.shape not in shapes:
        allowed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"the values must have shape {allowed}, not {values.storage.shape}")
    return values


def renewed(values: View, like: Storage) -> View:
    """The same array after its memory has moved."""
    return _fitting(values.renew(), like, (values.storage.shape,))


def revalued(view: View, values: View, window: slice | None = None) -> View:
    """The pattern of `view`, over a dense array or a window of one."""
    shape = view.storage.val.shape

    def select(array: Any) -> Any:
        array = array if window is None else array[window]
        return array if array.shape == shape else array.reshape(shape)

    return _over(replace(view.bare(), shown=_shown(view)), values, select)


def _over(bare: View, values: View, select: Callable[[Any], Any]) -> View:
    return replace(
        bare.with_values(select(values.storage.val), values.library),
        unchanged=values.unchanged,
        renew=lambda: _over(bare, renewed(values, bare.storage), select),
        shared=values.shared,
        pin=values.pin,
        origin=values.origin and Origin(values.origin.tensor, select),
        shown=bare.shown,
    )


def _shown(view: View) -> Callable[[], View | None] | None:
    if view.sealed:
        return view.shown
    # Arrays that ust made are kept only as long as someone can compare them with the copy.
    find: Callable[[], View | None] = weakref.ref(view) if view.owned else lambda: view
    pattern = view.pattern

    def source() -> View | None:
        found = find()
        return found if found and found.unchanged() and found.known_pattern() is pattern else None

    return source
