"""Walking sorted levels a coordinate at a time: runs of repeats, and unions of levels."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import repeat
from operator import and_, or_
from typing import NamedTuple

from ust.formats.dtypes import INT64

from ..kernel.algebra import cast, lane_count, ramp, select
from ..kernel.builder import KernelBuilder
from ..kernel.nodes import TRUE, ZERO, Expr
from .operands import Coordinates, Operand
from .points import Span

_EXHAUSTED = 2**62  # sorts after every coordinate


class Segment(NamedTuple):
    """Positions of level `k` whose coordinates never decrease."""

    operand: Operand
    k: int
    start: Expr
    stop: Expr

    @property
    def length(self) -> Expr:
        return self.stop - self.start


class Visit(NamedTuple):
    """A coordinate that some segment holds, with its positions in every segment."""

    coordinate: Expr
    spans: Sequence[Span]
    mask: Expr = TRUE


def union(
    builder: KernelBuilder, segments: Sequence[Segment], outer: Coordinates, lanes: int
) -> Iterator[Visit]:
    """A loop over each coordinate that any segment holds. A run is counted `lanes` at a time.

    The body has no branch on which segments hold it, since no processor could predict one.
    """
    cursors = [builder.variable("cursor", segment.start) for segment in segments]

    def phase(walked: Sequence[int], all_have_more: bool) -> Iterator[Visit]:
        more = [cursors[n] < segments[n].stop for n in walked]
        with builder.repeat_while(reduce(and_ if all_have_more else or_, more)):
            places = [builder.let("position", cursor) for cursor in cursors]
            heads = {
                n: builder.let("head", coordinate_at(segments[n], outer, places[n], inside))
                for n, inside in zip(walked, repeat(TRUE) if all_have_more else more)
            }
            least = builder.let("least", reduce(Expr.min, heads.values()))
            spans = [Span(place, ZERO) for place in places]
            for n, head in heads.items():
                if segments[n].operand.format.groups(segments[n].k):
                    rest = segments[n]._replace(start=places[n])
                    length = _run_length(builder, rest, outer, least, lanes)
                else:
                    # Against the others' heads and not the least, which would add a step's delay.
                    leads = (head <= other for m, other in heads.items() if m != n)
                    length = builder.let("present", cast(reduce(and_, leads, TRUE), INT64))
                builder.assign(cursors[n], places[n] + length)
                spans[n] = Span(places[n], length, readable=all_have_more)
            yield Visit(least, spans)

    every = range(len(segments))
    last = all(each.k == each.operand.format.tail - 1 for each in segments)
    if len(segments) != 2 or not last:  # each phase has its own copy of the loops inside
        yield from phase(every, len(segments) == 1)
        return
    for walked in (every, [0], [1]):
        yield from phase(walked, True)


def coordinate_at(
    segment: Segment, outer: Coordinates, position: Expr, inside: Expr = TRUE
) -> Expr:
    operand, k, _, _ = segment
    stored = operand.format.levels[k].coordinate(operand.view(k, outer, inside), position)
    return select(inside, stored, _EXHAUSTED)


def _run_length(
    builder: KernelBuilder, segment: Segment, outer: Coordinates, coordinate: Expr, lanes: int
) -> Expr:
    """How many positions at the segment's start hold `coordinate`, counted a vector at a time."""
    # The next vector does not wait for this one's count, so a long run is searched at full speed.
    probe = builder.variable("probe", segment.start - lanes)
    found = builder.variable("found", lanes)
    with builder.repeat_while(found.equals(lanes)):
        builder.assign(probe, probe + lanes)
        positions = builder.let("ahead", ramp(probe, lanes))
        inside = builder.let("inside", positions < segment.stop)
        ahead = coordinate_at(segment, outer, positions, inside)
        builder.assign(found, lane_count(ahead.equals(coordinate)))
    return builder.let("run", probe + found - segment.start)
