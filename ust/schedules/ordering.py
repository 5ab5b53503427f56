"""The order in which a schedule adds the terms of a sum, against that of the sequential loop.

The sequential loop follows the sparse operand's levels, and then counts along each dense index.
"""

from collections.abc import Iterable, Iterator, Sequence

from ust.codegen.schedule import Loop
from ust.formats.axes import Axis, Quotient
from ust.formats.inverse import closure, determined
from ust.planner.problem import Problem

from .nests import Choices
from .refusals import Fault


def over_terms(problem: Problem, axes: Iterable[Axis]) -> list[Axis]:
    """Those of some nested axes whose iterations add to the same outputs."""
    found: list[Axis] = []
    for axis in axes:
        if not determined(axis, closure([*problem.assignment.output.indices, *found])):
            found.append(axis)
    return found


def sequential_axes(problem: Problem) -> list[Axis]:
    outer = [index for index in problem.free if problem.is_output(index)]
    inner = [index for index in problem.free if index not in outer]
    return [*problem.axes, *outer, *inner]


def _joined(axes: Sequence[Axis]) -> list[Axis]:
    """Blocks in order, and then the places in a block, count along the whole axis."""
    found: list[Axis] = []
    for axis in axes:
        while found and isinstance(top := found[-1], Quotient) and axis == top.whole % top.divisor:
            axis = top.whole
            found.pop()
        found.append(axis)
    return found


def reassociations(problem: Problem, choices: Choices) -> Iterator[Fault]:
    """Each way in which the choices depart from the sequential loop's order."""
    schedule, split = choices.schedule, choices.split
    terms = over_terms(problem, (loop.axis for loop in schedule.loops))

    def fault(what: str, about: int | str) -> Fault:
        return Fault("arithmetic", f"{what}, which needs `arithmetic reassociate`", about)

    if split.private or split.long_rows is not None:
        yield fault("tasks that share a sum add their parts afterwards", "tasks")
    if schedule.atomic or schedule.tiled:
        yield fault("atomic sums and tile products add in an order of their own", "group")
    for depth, loop in enumerate(schedule.loops):
        if what := _departure(loop, terms):
            yield fault(what, depth)
    expected = over_terms(problem, sequential_axes(problem))
    if _joined(terms) != _joined(expected):
        depth = [loop.axis for loop in schedule.loops].index(terms[0])
        yield fault(f"the terms are not in the order of {', '.join(map(str, expected))}", depth)


def _departure(loop: Loop, terms: Sequence[Axis]) -> str | None:
    if loop.partial_sums > 1:
        return "partial sums take turns on the terms"
    if loop.axis not in terms:
        return None
    if loop.steps[0].lanes > 1:
        return f"each lane along `{loop.axis}` has a sum of its own"
    if loop.steps[0].copies > 1 and loop.axis != terms[-1]:
        return f"the copies of `{loop.axis}` take turns inside the loop over `{terms[-1]}`"
    return None
