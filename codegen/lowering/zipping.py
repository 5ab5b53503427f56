"""The union of two sorted levels, a vector at a time.

Lay one side's next coordinates against the other's, reversed. The smaller of each pair are then the
least of them all, and the comparison alone says how far each side moves on. So the next vector
does not wait while a bitonic network puts this one in order.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ust.formats.dtypes import INT64

from ..kernel.algebra import cast, first_lanes, lane_count, ramp, select, shuffle
from ..kernel.builder import KernelBuilder
from ..kernel.nodes import Expr
from .merging import Segment, Visit
from .operands import Coordinates
from .points import Span

# A key is a coordinate, above a bit for each side that holds it.
_KEY, _SIDES, _BOTH = np.dtype(np.uint32), 2, 0b11
MOST_ZIPPED = 2**30 - 1  # coordinates. It is also what stands past a segment's end.


def zipped(
    builder: KernelBuilder, segments: Sequence[Segment], outer: Coordinates, lanes: int
) -> Iterator[Visit]:
    """The coordinates of both segments are unique. Some lanes of each visit are idle."""
    cursors = [builder.variable("cursor", segment.start) for segment in segments]
    with builder.repeat_while((cursors[0] < segments[0].stop) | (cursors[1] < segments[1].stop)):
        places = [builder.let("position", cursor) for cursor in cursors]
        left, right = (
            _heads(builder, segment._replace(start=place), outer, lanes, side)
            for side, (segment, place) in enumerate(zip(segments, places))
        )
        right = builder.let("heads", shuffle(right, right, reversed(range(lanes))))
        taken = []
        for cursor, place, own, other in zip(cursors, places, (left, right), (right, left)):
            leads = builder.let("leads", own <= other | _BOTH)
            builder.assign(cursor, place + lane_count(leads))  # past its end, if both have ended
            taken.append(select(leads, own, 0))
        keys = _without_repeats(builder, _in_order(builder, taken[0] | taken[1]))
        holds = [builder.let("holds", (keys & 1 << side).differs(0)) for side in range(_SIDES)]
        spans = [Span(builder.packed(at, on), cast(on, INT64)) for at, on in zip(places, holds)]
        coordinates = builder.let("least", cast(keys >> _SIDES, INT64))
        yield Visit(coordinates, spans, builder.let("mask", holds[0] | holds[1]))


def _heads(
    builder: KernelBuilder, segment: Segment, outer: Coordinates, lanes: int, side: int
) -> Expr:
    operand, k, start, _ = segment
    inside = builder.let("inside", first_lanes(segment.length.min(lanes), lanes))
    stored = operand.format.levels[k].coordinate(operand.view(k, outer, inside), ramp(start, lanes))
    keys = cast(stored, _KEY) << _SIDES | 1 << side
    return builder.let("heads", select(inside, keys, MOST_ZIPPED << _SIDES))


def _in_order(builder: KernelBuilder, keys: Expr) -> Expr:
    """They rise and then fall."""
    lanes = keys.type.lanes
    for apart in (lanes >> n for n in range(1, lanes.bit_length())):
        keys = builder.let("keys", keys)
        partners = builder.let("partners", shuffle(keys, keys, (n ^ apart for n in range(lanes))))
        picks = (n + lanes * bool(n & apart) for n in range(lanes))
        keys = shuffle(keys.min(partners), keys.max(partners), picks)
    return builder.let("keys", keys)


def _without_repeats(builder: KernelBuilder, keys: Expr) -> Expr:
    """Of two neighbours with one coordinate, the first takes both sides' bits, the second none."""
    lanes = keys.type.lanes
    following = shuffle(keys, keys, (min(n + 1, lanes - 1) for n in range(lanes)))
    preceding = shuffle(keys, keys, (max(n - 1, 0) for n in range(lanes)))
    unless_second = select((keys ^ preceding).equals(_BOTH), 0, keys)
    is_first = (keys ^ following).equals(_BOTH)
    return builder.let("keys", select(is_first, keys | _BOTH, unless_second))
