"""The two checks that need no compiled code: a proof, and a test in finite fields."""

from collections.abc import Iterator

import numpy as np

from ust.formats.dtypes import accumulator_type

from .algebra import Algebra
from .egraph import SUM, Node, Ref
from .fields import Fields
from .interpreter import Interpreter
from .program import Program
from .rules import RULES, Rule, saturate
from .sgraph import SGraph

_MOST_NODES = 3000
_TRIALS, _TILE = 2, 2
_EXTENTS = 3, 5  # which tiles do not divide
_MOST_POINTS = 2**16  # of the widest nest of loops


def _unguarded(graph: Algebra, node: Node) -> Iterator[Ref]:
    yield graph.sum(node.operands, node.dtype)


# The axioms are the rules that lead towards a sum of products, whichever rules made the plan.
_AXIOMS = (
    *(rule for rule in RULES if not rule.local and rule.name != "factor"),
    Rule("drop a guard", SUM, _unguarded),
)


def prove(program: Program, plan: SGraph) -> bool:
    """Whether the plan's steps compose to the program, at every size and for every pattern."""
    graph = Algebra(program.sparse)
    claims = [
        (root, graph.add(plan.inlined(result.output), accumulator_type(result.dtype)))
        for root, result in zip(graph.add_results(program), program.results)
    ]

    def holds() -> bool:
        return all(graph.equal(*claim) for claim in claims)

    saturate(graph, _AXIOMS, lambda: holds() or len(graph) > _MOST_NODES)
    return holds()


def agrees(program: Program, plan: SGraph, random: np.random.Generator) -> bool:
    """Whether the plan, run tile by tile on random patterns, gives the program's very bits."""
    nests = [{x for each in step.reads for x in each.free} for step in plan.steps]
    extent = _EXTENTS[max(_EXTENTS) ** max(map(len, nests)) <= _MOST_POINTS]
    for _ in range(_TRIALS):
        extents = {domain: int(random.choice([_EXTENTS[0], extent])) for domain in program.domains}
        fields = Fields(random)
        operands = fields.operands(program, extents)
        expected = Interpreter(fields, operands, extents).results(program)
        found = Interpreter(fields, operands, extents).run(plan, program, _TILE)
        if not all(map(fields.equal, expected, found)):
            return False
    return True
