"""What a schedule must obey at every size. Lowering trusts these, and checks few of them."""

import math
from collections.abc import Iterator
from itertools import pairwise

from ust.codegen.expression import accesses
from ust.codegen.lowering.reduction import output_depth, writes_once
from ust.codegen.schedule import Loop, Step
from ust.codegen.target import Cpu
from ust.formats.axes import Axis, Digit, Dimension
from ust.formats.inverse import NotInvertible, closure, determined, invert
from ust.formats.levels import Level

from .gpu_rules import gpu_faults
from .nests import Choices, Nest, has_one_position, stored_level
from .ordering import over_terms, reassociations
from .refusals import Fault
from .task_rules import task_faults

MAX_UNROLLED = 1024  # copies of the innermost body, over all the steps of all the loops


def faults(nest: Nest, choices: Choices) -> list[Fault]:
    """The other rules take it for granted that the loops cover the nest."""
    return list(_coverage(nest, choices))[:1] or list(_Rules(nest, choices).faults())


def _coverage(nest: Nest, choices: Choices) -> Iterator[Fault]:
    problem, axes = nest.outline, [loop.axis for loop in choices.schedule.loops]
    for depth, axis in enumerate(axes):
        if axis in closure(axes[:depth]):
            yield Fault("legality", f"the loops outside have decided `{axis}` already", depth)
        if problem.driver and axis not in problem.intervals:
            known = ", ".join(f"`{each}`" for each in problem.intervals)
            yield Fault("legality", f"with this format, a loop runs along one of {known}", depth)
        whole = axis.whole if isinstance(axis, Digit) else axis
        if not (problem.driver or isinstance(whole, Dimension)):
            yield Fault("legality", "a dense loop runs along `i`, `i / n` or `i % n`", depth)
    try:
        invert(tuple(problem.extents), tuple(axes))
    except NotInvertible as error:
        if isinstance(error.culprit, int):
            yield Fault("legality", "the other loops decide this axis", error.culprit)
        else:
            yield Fault("legality", f"the loops do not cover `{error.culprit}`")
    for k, axis in enumerate(problem.axes):
        if problem.sparse.format.levels[k].full:
            continue
        if axis not in axes:
            yield Fault("legality", f"no loop walks the stored level `{axis}`")
            return
        outside = closure(axes[: axes.index(axis)])
        for above in (each for each in problem.axes[:k] if not determined(each, outside)):
            reason = f"`{axis}` is stored under `{above}`, so its loop must be inside that one's"
            yield Fault("legality", reason, axes.index(axis))


class _Rules:
    def __init__(self, nest: Nest, choices: Choices) -> None:
        self.nest, self.choices, self.problem = nest, choices, nest.outline
        self.assignment, self.schedule = nest.assignment, choices.schedule
        self.loops = choices.schedule.loops
        self.terms = over_terms(self.problem, (loop.axis for loop in self.loops))
        self.depth = output_depth(self.assignment, self.loops)
        self.once = writes_once(self.assignment, self.problem.types, self.schedule)

    def faults(self) -> Iterator[Fault]:
        yield from self._size()
        for depth, loop in enumerate(self.loops):
            for reason in (*self._steps(loop, depth), *self._options(loop, depth)):
                yield Fault("legality", reason, depth)
            if collision := self._collision(loop, depth):
                yield Fault("race", collision, depth)
        yield from self._temporaries()
        if isinstance(target := self.nest.target, Cpu):
            yield from task_faults(self.problem, self.choices, self.terms)
            if self.schedule.fused and not target.fma:
                yield Fault("arithmetic", f"{target.name} has no fused multiply-add", "arithmetic")
        else:
            yield from gpu_faults(self.problem, self.schedule, self.terms)
        if not self.choices.reassociates:
            yield from reassociations(self.problem, self.choices)

    def _stored(self, axis: Axis) -> Level | None:
        k = stored_level(self.problem, axis)
        return None if k is None else self.problem.sparse.format.levels[k]

    def _runs_together(self, loop: Loop) -> bool:
        """Whether several of its iterations share the loops inside."""
        first, jams = loop.steps[0], loop.jams or self._stored(loop.axis) is None
        return first.lanes > 1 or (first.copies > 1 and jams)

    def _walked_under(self, loop: Loop) -> Axis | None:
        """A stored level whose positions depend on a loop, and whose own loop takes one parent."""
        axes = self.problem.axes
        for k, axis in enumerate(axes):
            if (level := self._stored(axis)) and level.branches and loop.axis in axes[:k]:
                if not (loop.interleaved or (level.lockstep and loop.steps[0].copies == 1)):
                    return axis
        return None

    def _size(self) -> Iterator[Fault]:
        copies = [sum(step.copies for step in loop.steps) for loop in self.loops]
        if (size := math.prod(copies)) > MAX_UNROLLED:
            reason = f"the steps make {size} copies of the body, and at most {MAX_UNROLLED} may be"
            yield Fault("limit", reason, copies.index(max(copies)))

    def _steps(self, loop: Loop, depth: int) -> Iterator[str]:
        first, level, k = (
            loop.steps[0],
            self._stored(loop.axis),
            stored_level(self.problem, loop.axis),
        )
        if any(step.lanes.bit_count() > 1 for step in loop.steps):
            yield "the number of lanes is a power of two"
        if any(step.masked and step.lanes == 1 for step in loop.steps):
            yield "only a step with several lanes is masked"
        if any(b.lanes > a.lanes or b.size > a.size for a, b in pairwise(loop.steps)):
            yield "a step takes what the one before has left, so it can be no larger"
        if first.lanes > 1 and any(each.steps[0].lanes > 1 for each in self.loops[:depth]):
            yield "only one loop of a nest has lanes"
        if self._runs_together(loop) and (below := self._walked_under(loop)):
            yield f"each `{loop.axis}` has a `{below}` of its own, so they cannot run together"
        if any(step.repeats for step in loop.steps):
            reads = self.assignment.output in accesses(self.assignment.value)
            if first.lanes > 1 or (level and level.coded) or loop.preloads:
                yield "a repeating step has one lane, and takes plain positions or coordinates"
            if depth >= self.depth or not self.once or reads or self.schedule.atomic:
                yield "a repeating step does an iteration again, so that must only store"
        if k is None or level is None or loop.steps == (Step(),):
            return
        if loop.lookahead:
            yield "a loop by runs takes one run at a time, so it has no steps"
        elif has_one_position(self.problem, self.loops, loop):
            yield f"`{loop.axis}` has one position here; give the steps to the loop above"
        if level.coded and first.lanes > 1 and loop.steps[-1].lanes != first.lanes:
            if level.consecutive and not level.fills:
                yield "this level's cursor needs the same lanes in every step"

    def _options(self, loop: Loop, depth: int) -> Iterator[str]:
        problem, k, level = (
            self.problem,
            stored_level(self.problem, loop.axis),
            self._stored(loop.axis),
        )
        plain, copies = level is not None and not level.coded, loop.steps[0].copies
        is_last = plain and k == len(problem.axes) - 1
        if loop.partial_sums > 1 and not self.depth <= depth == len(self.loops) - 1:
            yield "partial sums belong to the innermost loop, when it runs over one sum's terms"
        elif loop.partial_sums > copies:
            yield f"{copies} copies cannot take turns on {loop.partial_sums} partial sums"
        if loop.lookahead:
            format = problem.sparse.format if plain else None
            if not (format and k is not None and format.groups(k) and k < format.sorted_levels):
                yield "only a sorted level that repeats its coordinates has runs"
            elif any(not each.lookahead for each in self._run_above(k)):
                yield "the levels above must be walked by runs too"
            if loop.lookahead.bit_count() > 1:
                yield "runs are measured a power of two at a time"
        if loop.preloads:
            if not is_last or any(s.lanes > 1 or s.copies.bit_count() > 1 for s in loop.steps):
                yield "`preload` needs a stored last level, one lane, and copies in powers of two"
        if loop.jams and not (plain and copies > 1 and not loop.lookahead):
            yield "`jam` is for the copies of a loop over stored positions"
        if loop.prefetch and not (is_last if problem.driver else isinstance(loop.axis, Dimension)):
            yield "`prefetch` is for a stored last level, or for an index of a dense nest"
        if loop.anticipates and not problem.driver:
            yield "`fetch rows` is for a nest with a sparse operand"
        if loop.extent:
            whole = loop.axis in problem.free and loop.axis in problem.summed
            if not whole or loop.axis == self.choices.split.axis:
                yield "`extent` is for a dense index that is summed over within one task"
            elif loop.extent != problem.length(loop.axis):
                yield f"the size of `{loop.axis}` is {problem.length(loop.axis)}"
        if loop.interleaved:
            yield from self._interleaving(loop, depth)
        if loop.spread and self.nest.on_cpu:
            yield "only a GPU has a grid to spread over"

    def _run_above(self, k: int) -> list[Loop]:
        axes = self.problem.axes[self.problem.sparse.format.run(k).start : k]
        return [loop for loop in self.loops if loop.axis in axes]

    def _interleaving(self, loop: Loop, depth: int) -> Iterator[str]:
        problem = self.problem
        inner = tuple(each.axis for each in self.loops[depth:])
        if not (problem.driver and problem.interleaving and inner[:2] == problem.axes):
            yield "`interleave` is for the rows of a level such as ell, just outside its loop"
        elif any((s.copies, s.lanes) != (1, problem.interleaving[0]) for s in loop.steps):
            yield f"this level keeps {problem.interleaving[0]} rows together: one vector's lanes"

    def _collision(self, loop: Loop, depth: int) -> str | None:
        """Iterations that run together each load their output before any of them stores it."""
        level = self._stored(loop.axis)
        if not self._runs_together(loop) or depth >= self.depth or self.schedule.atomic:
            return None
        if loop.axis in self.terms:
            return (
                f"iterations of `{loop.axis}` that run together would add to one output at once; "
                "move the loop inside those of the output, or drop its steps"
            )
        if level is None or self.assignment.pattern:
            return None
        k, format = self.problem.axes.index(loop.axis), self.problem.sparse.format
        by_runs = k and not level.branches and format.is_unique and not format.groups(k)
        if (level.unique and level.branches) or by_runs:
            return None
        return f"`{loop.axis}` may store a coordinate twice, and both would update one output"

    def _temporaries(self) -> Iterator[Fault]:
        choices, assignment, problem = self.choices, self.assignment, self.problem
        terms = [each for reduction in assignment.reductions for each in accesses(reduction)]
        for access, pack in choices.copies:
            about = f"copy {access}"
            if access not in terms or access not in problem.dense_accesses:
                yield Fault("legality", "only a dense operand of a sum is copied", about)
            has_tasks = self.nest.on_cpu and not self.nest.tiled
            if (pack.private and not has_tasks) or (pack.optional and not pack.private):
                reason = "copies for each thread need a CPU's tasks, and only they may be skipped"
                yield Fault("legality", reason, about)
        if choices.contiguous and not (choices.copies or choices.staged):
            yield Fault("legality", "there is no copy and no stage to lay out", "contiguous")
        if choices.staged and (assignment.pattern or not assignment.reductions):
            yield Fault("legality", "only the sums of a dense output are staged", "stage")
        split, output = choices.split, problem.types[assignment.output.operand].val.dtype
        shared = split.private or split.long_rows is not None or self.schedule.atomic
        is_plain = assignment.value in assignment.reductions and output == assignment.dtype
        if (shared or not self.once) and not (choices.staged or is_plain):
            reason = "a sum that is formed in several visits must be finished apart; add `stage`"
            yield Fault("legality", reason, "tasks" if shared else "nest")
        if assignment.pattern and not self.once:
            yield Fault("legality", "the loops over a sparse output's slots come first")
