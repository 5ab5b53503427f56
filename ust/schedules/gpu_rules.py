"""What a schedule for a GPU must obey besides, since all of its groups run at once."""

from collections.abc import Iterator, Sequence

from ust.codegen.cuda.printer import BLOCK, TILE_WIDTH, WARP
from ust.codegen.expression import SUM
from ust.codegen.lowering.reduction import output_depth, writes_once
from ust.codegen.schedule import Loop, Schedule, Step
from ust.formats.axes import Axis
from ust.planner.gpu_schedules import tile_product
from ust.planner.problem import Problem

from .refusals import Fault

_MOST_SLOTS = 8  # lanes that one thread holds


def gpu_faults(problem: Problem, schedule: Schedule, terms: Sequence[Axis]) -> Iterator[Fault]:
    if schedule.tiled:
        vector = schedule.loops[0].axis
        fixed = vector in problem.free and tile_product(problem, vector)  # type: ignore[arg-type]
        if not fixed or fixed.schedule != schedule:
            reason = f"a tile product has fixed loops, in groups of {TILE_WIDTH}; export it again"
            yield Fault("legality", reason, "group")
        return
    yield from _groups(problem, schedule)
    for depth, loop in enumerate(schedule.loops):
        if loop.prefetch or loop.anticipates or loop.preloads or loop.lookahead > 1:
            reason = "a GPU has no `prefetch`, `fetch rows` or `preload`, and `runs 1`"
            yield Fault("legality", reason, depth)
        if loop.spread and (why := _unspreadable(problem, schedule, depth)):
            yield Fault("legality", why, depth)
        if loop.spread and loop.axis in terms and not schedule.atomic:
            reason = f"groups along `{loop.axis}` would add to one output; make them `atomic`"
            yield Fault("race", reason, depth)
    adds = [reduction.reducer == SUM for reduction in problem.assignment.reductions]
    if schedule.atomic and (problem.assignment.pattern or not (adds and all(adds))):
        yield Fault("legality", "only sums into a dense output are atomic", "group")
    if schedule.share and not (schedule.atomic and problem.driver and _has_two_levels(problem)):
        reason = "shares take atomic sums, over a first level and the entries under it"
        yield Fault("legality", reason, "group")
    alone = schedule.group == 1 and not any(loop.spread for loop in schedule.loops)
    if not (schedule.atomic or alone or writes_once(problem.assignment, problem.types, schedule)):
        reason = "the loops clear the output and return to it, and nothing makes threads wait"
        yield Fault("barrier", f"{reason} for each other between; make them `atomic`", "group")


def _groups(problem: Problem, schedule: Schedule) -> Iterator[Fault]:
    group, loops = schedule.group, schedule.loops
    vectors = [depth for depth, loop in enumerate(loops) if loop.steps[0].lanes > 1]
    if group.bit_count() > 1 or (group > 1 and not vectors):
        yield Fault("legality", "a group is a power of two, and shares a loop's lanes", "group")
    for depth in vectors:
        lanes, *others = {step.lanes for step in loops[depth].steps}
        if others or not group <= lanes <= group * _MOST_SLOTS:
            each = f"1 to {_MOST_SLOTS} for each of {group} threads"
            yield Fault("legality", f"each step needs the same lanes: {each}", depth)
        if group > WARP and depth < output_depth(problem.assignment, loops):
            yield Fault("legality", "a group larger than a warp only forms one sum", "group")
    if WARP < group < BLOCK:
        reason = f"groups of {group} would share a block, and reach its barrier at different times"
        yield Fault("barrier", reason, "group")


def _unspreadable(problem: Problem, schedule: Schedule, depth: int) -> str | None:
    loop: Loop = schedule.loops[depth]
    taken = [each.spread for each in schedule.loops[:depth]] + [1] * bool(schedule.share)
    if loop.spread in taken:
        return f"axis {'xyz'[loop.spread - 1]} of the grid is taken"
    if loop.axis not in problem.intervals:
        return "only an index or a level is spread"
    if len(loop.steps) > 1 or loop.lookahead or loop.extent or loop.steps[0] == Step(repeats=True):
        return "a spread loop has one step, and no runs or extent"
    level = dict(zip(problem.axes, problem.sparse.format.levels if problem.driver else ()))
    if (own := level.get(loop.axis)) and not own.full and (own.coded or not own.branches):
        return f"the positions of `{loop.axis}` cannot be dealt out"
    return None


def _has_two_levels(problem: Problem) -> bool:
    format = problem.sparse.format
    if format.head or format.tail != 2 or format.is_coded or problem.diagonal is not None:
        return False
    return format.groups(0) or format.levels[1].branches
