"""Operations that move entries or drop them, and compute nothing."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from ust.formats.dtypes import BOOL

from ..expression import joined
from . import elementwise, reductions
from .symbols import Symbol


def transpose(x: Symbol, axes: tuple[int, ...] | None = None) -> Symbol:
    order = tuple(reversed(range(x.ndim))) if axes is None else normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"a transpose of {x.ndim} dimensions takes {x.ndim} axes, not {order}")
    shape = tuple(x.shape[axis] for axis in order)
    return x.placed(tuple(map(order.index, range(x.ndim))), shape)


def with_new_axes(x: Symbol, key: Any) -> Symbol:
    """`x[key]`, for a key made of `None`, `:` and `...`."""
    items = key if isinstance(key, tuple) else (key,)
    whole = [isinstance(item, slice) and item == slice(None) for item in items]
    if not all(each or item is None or item is Ellipsis for each, item in zip(whole, items)):
        raise TypeError("a traced array takes only None, : and ... as indices; index it beforehand")
    if sum(whole) > x.ndim or items.count(Ellipsis) > 1:
        raise IndexError(f"too many indices for an array of shape {x.shape}")
    kept: list[bool] = []
    for item in items if Ellipsis in items else (*items, Ellipsis):
        kept += [True] * (x.ndim - sum(whole)) if item is Ellipsis else [item is not None]
    sizes = iter(x.shape)
    places = [place for place, is_kept in enumerate(kept) if is_kept]
    return x.placed(tuple(places), tuple(next(sizes) if is_kept else 1 for is_kept in kept))


def kept_where(condition: Symbol, x: Symbol) -> Symbol:
    """`x` without the entries where the condition is false."""
    if not x.sparse:
        return elementwise.where(condition, x, x.trace.literal(False))
    x.trace.prunes = True
    return x.restricted(joined("and", [x.stored, condition.within(BOOL)]))


def _offset(x: Symbol) -> Symbol:
    """Which diagonal each entry is on."""
    if x.ndim < 2:
        raise ValueError(f"an array of shape {x.shape} has no diagonals")
    return elementwise.subtract(x.coordinate(-1), x.coordinate(-2))


def tril(x: Symbol, k: Symbol) -> Symbol:
    return kept_where(elementwise.less_equal(_offset(x), k), x)


def triu(x: Symbol, k: Symbol) -> Symbol:
    return kept_where(elementwise.less_equal(k, _offset(x)), x)


def diagonal_by_row(x: Symbol, k: Symbol, rows: int, columns: int) -> Symbol:
    """Along a last axis, each row's entry on diagonal `k`, or zero."""
    x = transpose(x, (*(d for d in range(x.ndim) if d not in (rows, columns)), rows, columns))
    on_diagonal = kept_where(elementwise.equal(_offset(x), k), x)
    return reductions.sum(on_diagonal, -1, x.dtype, False)


def nonzeros(x: Symbol) -> Symbol:
    x.trace.prunes = True
    return elementwise.mask(x, x)


def count_nonzero(x: Symbol, axis: reductions.Axes, keepdims: bool) -> Symbol:
    return reductions.sum(elementwise.astype(x, BOOL), axis, None, keepdims)


def count_stored(x: Symbol) -> Symbol:
    return reductions.sum(x.holding(x.stored, BOOL), None, None, False)
