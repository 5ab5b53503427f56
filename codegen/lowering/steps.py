"""One loop as its steps: unrolled, vectorised, and then whatever is left."""

from collections.abc import Iterator

from ..kernel.algebra import ramp
from ..kernel.builder import KernelBuilder
from ..kernel.nodes import TRUE, Const, Expr
from ..schedule import Loop, Step
from .operands import identifier


def steps(
    builder: KernelBuilder, loop: Loop, start: Expr, stop: Expr
) -> Iterator[list[tuple[Expr, Expr]]]:
    """For each step, the counter and the mask of each copy of its body."""
    start, stop = builder.let("start", start), builder.let("stop", stop)
    # With constant bounds, steps that would not run are not generated.
    static = isinstance(start, Const) and isinstance(stop, Const)
    resume = builder.variable("resume", start)
    most_left = None
    for step, following in zip(loop.steps, (*loop.steps[1:], None)):
        leaves = 0 if step.repeats else step.size - (step.lanes if step.masked else 1)
        if step.copies == 1 and following == Step(1, step.lanes, masked=True) and not static:
            leaves = step.size
        once = most_left is not None and most_left <= step.size
        for counter in builder.count(
            identifier(loop.axis), start, stop - leaves, step.size, loop.spread, once
        ):
            *full, last = (ramp(counter + at, step.lanes) for at in range(0, step.size, step.lanes))
            if step.repeats:
                *full, last = (builder.let("at", each.min(stop - 1)) for each in (*full, last))
            mask = builder.let("mask", last < stop) if step.masked else TRUE
            yield [*((copy, TRUE) for copy in full), (last, mask)]
            if following and not static:
                builder.assign(resume, counter + step.size)
        trips = ((stop - leaves - start).max(0) + (step.size - 1)) // step.size
        start = start + trips * step.size if static else builder.let("start", resume)
        most_left = leaves
