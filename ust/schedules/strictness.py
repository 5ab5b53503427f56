"""The nearest schedule that gives the bits of the sequential loop."""

from collections.abc import Iterator
from dataclasses import replace

from ust.codegen.lowering.reduction import writes_once
from ust.codegen.schedule import Loop, Schedule, Step
from ust.planner.splits import Split

from . import rules, writing
from .checking import legal
from .nests import Choices, Nest
from .ordering import over_terms, sequential_axes


def strict(text: str) -> str:
    """The same schedule with no reassociation and no fused multiply-add.

    It keeps what does not touch the order of a sum, such as lanes and tasks along the output.
    """
    document = legal(text)
    for group in document.groups:
        group.entries = [
            replace(entry, choices=_strict(entry.nest, entry.choices)) for entry in group.entries
        ]
    return writing.text(document)


def _strict(nest: Nest, choices: Choices) -> Choices:
    *near, sequential = _candidates(nest, replace(choices, reassociates=False))
    return next((each for each in near if not rules.faults(nest, each)), sequential)


def _candidates(nest: Nest, choices: Choices) -> Iterator[Choices]:
    problem, schedule, split = nest.outline, choices.schedule, choices.split
    split = Split() if split.private else replace(split, long_rows=None)
    yield replace(choices, split=split, schedule=replace(schedule, fused=False))
    terms = over_terms(problem, (loop.axis for loop in schedule.loops))
    loops = tuple(
        replace(loop, steps=(Step(),), partial_sums=1, preloads=False, jams=False, spread=0)
        if loop.axis in terms
        else loop
        for loop in schedule.loops
    )
    group = schedule.group if any(loop.steps[0].lanes > 1 for loop in loops) else 1
    yield replace(choices, split=split, schedule=Schedule(loops, group=group))
    plain = Schedule(tuple(map(Loop, sequential_axes(problem))))
    staged = not writes_once(nest.assignment, problem.types, plain)
    yield Choices(plain, split, staged=staged)
    yield Choices(plain, staged=staged)
