"""The order of each intermediate's axes in memory, which is settled last."""

from collections.abc import Sequence
from dataclasses import replace

from ust.codegen.expression import Access

from .program import domain_of
from .sgraph import SGraph
from .steps import Step


def laid_out(plan: SGraph) -> SGraph:
    """With the intermediates numbered in order, too."""
    moves: dict[str, tuple[str, Sequence[int]]] = {}

    def moved(access: Access) -> Access:
        if access.operand not in moves:
            return access
        name, order = moves[access.operand]
        return Access(name, tuple(access.indices[axis] for axis in order))

    for step in plan.steps:
        if not step.name.startswith("out"):
            moves[step.name] = f"t{len(moves)}", _order(step.mapped(moved), plan.steps)
    kernels = [
        replace(
            kernel,
            steps=tuple(step.mapped(moved) for step in kernel.steps),
            local=frozenset(moves[name][0] for name in kernel.local),
        )
        for kernel in plan.kernels
    ]
    return replace(plan, kernels=tuple(kernels))


def _order(step: Step, steps: Sequence[Step]) -> list[int]:
    """As in what the step reads; but the lanes of a sparse loop need a dense axis to be last."""
    output, pattern = step.assignment.output, step.assignment.pattern
    last = [domain_of(index) for index in steps[-1].assignment.output.free[-1:]]

    def depth(axis: int) -> tuple[int, ...]:
        index = output.indices[axis]
        if pattern and index in pattern.indices:
            return -1, False, pattern.indices.index(index)
        reads = (each.indices for each in step.reads if index in each.indices)
        from_end = min((len(each) - each.index(index) for each in reads), default=0)
        return -from_end, domain_of(index) in last, axis

    order = sorted(range(len(output.indices)), key=depth)
    uses = [(x, each) for each in steps for x in each.reads if x.operand == step.name]
    for access, user in [] if pattern else [*uses, (output, step)]:
        if user.lanes in access.indices:
            return sorted(order, key=lambda axis: access.indices[axis] == user.lanes)
    return order
