"""Schedules for a sparse operand that is in no cache."""

from dataclasses import replace

from ust.codegen import schedule

from ..problem import Problem
from ..strategy import Strategy

_AHEAD, _GROUP = 512, 4  # entries: how early they are fetched, and how many share a prefetch
_LONG_ROW = 48  # shorter ones lose as much in their tails


def fetching_ahead(problem: Problem, strategy: Strategy) -> Strategy:
    """Among short loops and other loads, a processor's prefetcher loses the stream of entries."""
    if problem.driver is None:
        return strategy
    (*outer, last), format = strategy.schedule.loops, problem.sparse.format
    level = format.levels[-1]
    if last.axis != problem.axes[-1] or format.is_coded or level.full or not level.branches:
        return strategy
    is_long = problem.segment_length(len(problem.axes) - 1) >= _LONG_ROW
    if strategy.vector is not None and is_long and last == schedule.Loop(last.axis):
        last = replace(last, steps=(schedule.Step(_GROUP), *last.steps))
    last = replace(last, prefetch=_AHEAD) if last.steps[0].size > 1 else last
    return replace(strategy, schedule=replace(strategy.schedule, loops=(*outer, last)))
