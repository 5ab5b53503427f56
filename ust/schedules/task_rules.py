"""What the division of a nest among a CPU's tasks must obey."""

from collections.abc import Iterator, Sequence

from ust.codegen.lowering.reduction import writes_once
from ust.formats.axes import Axis, Dimension, as_quotient
from ust.formats.inverse import closure
from ust.planner.problem import Problem
from ust.planner.splits import Split

from .nests import Choices, stored_level
from .refusals import Fault, Kind


def task_faults(problem: Problem, choices: Choices, terms: Sequence[Axis]) -> Iterator[Fault]:
    """`terms` are the axes whose iterations add to the same outputs."""
    split, loops = choices.split, choices.schedule.loops
    if (axis := split.axis) is None:
        return
    once = writes_once(problem.assignment, problem.types, choices.schedule)
    looped, is_root = [loop.axis for loop in loops], axis in problem.axes[:1]
    if axis not in problem.intervals or (
        problem.driver and axis not in (*looped, *closure(looped))
    ):
        yield _fault(f"tasks divide an index or a level, not `{axis}`")
    elif is_root and not problem.sparse.format.divides:
        yield _fault("a coded root can only be read from its start")
    elif split.private or split.slots:
        yield from _sharing(problem, split, axis, once)
    else:
        yield from _owning(problem, split, axis)
    if problem.driver and _has_windows(problem, axis) and axis in problem.free and not once:
        yield _fault(f"tasks own `{axis}` only if the loops finish each output in one visit")
    if split.long_rows is not None and not _has_rows_to_share(problem, split, terms):
        yield _fault("long rows are shared when tasks own the first level, and the next is summed")
    if any(loop.interleaved for loop in loops) and not is_root and axis in problem.axes:
        yield _fault("interleaved rows are divided only by rows")


def _fault(reason: str, kind: Kind = "legality") -> Fault:
    return Fault(kind, reason, "tasks")


def _has_windows(problem: Problem, axis: Axis) -> bool:
    """Whether a part of the axis is a window of the output."""
    return problem.is_output(axis) and isinstance(as_quotient(axis)[0], Dimension)


def _sharing(problem: Problem, split: Split, axis: Axis, once: bool) -> Iterator[Fault]:
    can_own = problem.is_output(axis) and (once or _has_windows(problem, axis))
    if axis not in (problem.axes[:1] if problem.driver else problem.summed):
        yield _fault("tasks share the first level of a sparse operand, or a dense sum's index")
    elif split.slots and not problem.is_output(axis):
        yield _fault(f"the output has no slots under `{axis}`", "race")
    elif split.private and can_own and not split.by_position:
        yield _fault(f"tasks can own `{axis}`, so they share no sum")
    elif not problem.assignment.reductions and not split.slots:
        yield _fault("there is no sum to share")


def _owning(problem: Problem, split: Split, axis: Axis) -> Iterator[Fault]:
    level = stored_level(problem, axis)
    is_searchable = level is None or (level == 0 and problem.sparse.format.sorted_levels)
    if not _has_windows(problem, axis):
        reason = f"tasks that own parts of `{axis}` would write the same outputs"
        yield _fault(f"{reason}; `tasks share` gives each a private sum", "race")
    elif split.filters and level is None:
        yield _fault(f"with this format it is `tasks own {axis}`")
    elif not split.filters and not is_searchable:
        yield _fault(f"with this format it is `tasks filter {axis}`")


def _has_rows_to_share(problem: Problem, split: Split, terms: Sequence[Axis]) -> bool:
    if split.private or split.filters or split.axis not in problem.axes[:1]:
        return False
    format = problem.sparse.format
    if format.head or format.is_coded or problem.assignment.pattern:
        return False
    under = (stored_level(problem, axis) == 1 and axis in terms for axis in problem.axes[1:2])
    return format.groups(0) or any(under)
