"""The checks of compiled code: on hard inputs, and against float64 on the real operands."""

from typing import Any

import numpy as np

from ust.codegen.expression import Stored, masked
from ust.codegen.schedule import ScheduleError
from ust.formats.dtypes import Array, accumulator_type, double_type
from ust.formats.format import as_format
from ust.planner import memory
from ust.planner.formulas.formula import Formula
from ust.superopt.costs import Sizes
from ust.superopt.guards import unguarded, wide
from ust.superopt.sgraph import SGraph

from ..creation import asarray
from ..evaluation import evaluate
from .distances import distance, epsilon, scale
from .execution import Executable
from .hard_inputs import HardInputs
from .problems import Problem

_MOST_BYTES = memory.PHYSICAL / 32  # of intermediates, before they are widened


def _values(result: Any) -> Array:
    """On the host, and only the stored ones of a sparse result."""
    tensor = asarray(result).to("cpu")
    return tensor.to_numpy() if tensor.format.is_strided else tensor.val


def objection(executable: Executable, hard: HardInputs) -> str:
    """Why a plan must not win, if there is a reason."""
    try:
        if kind := hard.failure(executable.plan):
            return f"less accurate on {kind}"
        matches = matches_float64(executable.problem, executable.plan, executable)
    except (ScheduleError, MemoryError) as error:
        return f"cannot be checked: {error}"
    return "" if matches else "differs from float64"


def matches_float64(problem: Problem, plan: SGraph, executable: Executable) -> bool:
    """Whether the compiled plan, with its results poisoned first, gives what the planner does."""
    results = executable(problem.given, poisoned=True)
    if plan.memory(Sizes.of(*problem.example), tiled=False) > _MOST_BYTES:
        # Only tiles make it fit. The poison must be gone, and small operands have shown the rest.
        return results is not None and not any(np.isnan(_values(x)).any() for x in results)
    operands = problem.prepared(problem.given)
    for result, found in zip(problem.program.results, results or ()):
        value, indices = wide(unguarded(plan.inlined(result.output))), result.output.free
        value = masked(Stored(result.pattern), value) if result.pattern else value
        format = None if result.pattern else as_format("dense", len(indices))
        formula = Formula(value, indices, double_type(result.dtype), format, result.pattern)
        expected = _values(evaluate(formula, operands))
        tolerance = 4 * max(epsilon(accumulator_type(result.dtype)) ** 0.5, epsilon(result.dtype))
        allowed = tolerance * scale(expected)
        if distance(_values(found).reshape(expected.shape), expected) > allowed:
            return False
    return results is not None
