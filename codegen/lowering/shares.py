"""Equal shares of a level's positions, however its parents divide them.

Each parent counts as one more position, so that no share has a long stretch of childless ones.
"""

from collections.abc import Iterator

from ..kernel.algebra import select
from ..kernel.builder import parameter
from ..kernel.nodes import Expr
from .loops import Nest
from .operands import Operand, slice_names

ITEMS = "items"  # the parameters for how many positions are shared out, those of parents included,
PARENTS = "parents"  # and how many the root has


def shares(nest: Nest) -> Iterator[None]:
    """If the schedule asks, a spread loop that confines the nest to one share at a time."""
    size = nest.schedule.share
    if not size:
        yield
        return
    driver = nest.driver
    assert driver is not None
    k = max(nest.axes.index(loop.axis) for loop in nest.schedule.loops if loop.sliced)
    total = parameter(ITEMS)
    for start in nest.builder.count("share", 0, total, size, spread=1):
        stop = nest.builder.let("stop", (start + size).min(total))
        positions = start, stop
        if k:
            first, last = _parent(driver, start), _parent(driver, stop)
            positions, origin = (start - first, stop - last), driver.bounds(0)[0]
            nest.confine(nest.axes[0], origin + first, origin + last + 1)
            nest.computed.update(zip(slice_names(driver.name, 0), (first, last + 1)))
        nest.computed.update(zip(slice_names(driver.name, k), positions))
        yield


def _parent(driver: Operand, item: Expr) -> Expr:
    """The position in the root that an item belongs to, by bisection."""
    builder, level = driver.builder, driver.format.levels[1]
    low, count = builder.variable("low", 0), builder.variable("count", parameter(PARENTS))
    with builder.repeat_while(count > 1):
        half = builder.let("half", count >> 1)
        middle = builder.let("middle", low + half)
        start = level.first(driver.view(1, {}), middle)
        builder.assign(low, select(start + middle <= item, middle, low))
        builder.assign(count, count - half)
    return builder.let("parent", low)
