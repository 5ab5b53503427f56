"""What one order of entries says about another.

An order is a list of axes, compared lexicographically. Rows then columns is also the order of rows
then `j - i`, and of `i / 4`, `i % 4`, `j`: none of those needs a sort.
"""

from collections.abc import Sequence

from ust.formats.axes import Axis, Remainder, Skew, Sum, as_quotient
from ust.formats.format import TensorFormat
from ust.formats.inverse import closure, determined


def implies(order: Sequence[Axis], wanted: Sequence[Axis]) -> bool:
    """Whether entries in `order` are in the `wanted` order too. False where it cannot tell."""
    tied: set[Axis] = set()  # the axes on which two entries are taken to be equal so far
    for axis in wanted:
        while not determined(axis, tied):
            leading = next((each for each in order if not determined(each, tied)), None)
            if leading is None:
                return False
            ours, theirs = _plainest(axis, tied), _plainest(leading, tied)
            (whole, divisor), (other, other_divisor) = as_quotient(ours), as_quotient(theirs)
            if whole != other or (divisor % other_divisor and other_divisor % divisor):
                return False
            coarser = {axis, ours} if divisor >= other_divisor else {leading, theirs}
            tied = closure(tied | coarser)
    return True


def sorting_keys(order: Sequence[Axis], wanted: Sequence[Axis]) -> list[Axis]:
    """The fewest leading axes of `wanted` that a stable sort must put in front of `order`."""
    return next(
        list(wanted[:n]) for n in range(len(wanted) + 1) if implies([*wanted[:n], *order], wanted)
    )


def traversal(source: TensorFormat, wanted: Sequence[Axis]) -> tuple[Sequence[Axis], list[Axis]]:
    """The loops over a format that come closest to the wanted order, and the order they give."""
    if source.is_strided:
        leading = (d for axis in wanted for d in sorted(axis.dimensions, key=str))
        loops: list[Axis] = list(dict.fromkeys([*leading, *source.axes]))
        return loops, loops
    stored = list(source.axes[: source.sorted_levels])
    if len(stored) < len(source.axes):
        return source.axes, stored
    best = min(stored, _by_rows(source), key=lambda order: len(sorting_keys(order, wanted)))
    return best, best


def _by_rows(source: TensorFormat) -> list[Axis]:
    """The levels, with a block's rows visited one at a time across the blocks that share them."""
    order = list(source.axes)
    for axis in source.axes[source.tail :]:
        if isinstance(axis, Remainder) and (outer := axis.whole // axis.divisor) in order:
            k = source.axes.index(outer)
            if k < source.tail and source.levels[k].unique and source.run(k)[-1] == k:
                order.remove(axis)
                order.insert(order.index(outer) + 1, axis)
    return order


def _plainest(axis: Axis, tied: set[Axis]) -> Axis:
    """An axis that differs from `axis` by a constant, among entries that are tied."""
    if isinstance(axis, Remainder) and determined(axis.whole // axis.divisor, tied):
        return _plainest(axis.whole, tied)
    if isinstance(axis, Skew) and determined(axis.right, tied):
        return _plainest(axis.left, tied)
    if isinstance(axis, Sum) and determined(axis.left, tied):
        return _plainest(axis.right, tied)
    return axis
