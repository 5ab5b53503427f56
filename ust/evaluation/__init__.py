"""Evaluating a formula on users' operands: one look-up for its plan, and then its steps."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ust.codegen.kernel.nodes import Kernel
from ust.codegen.target import Target
from ust.planner.formulas.formula import Formula
from ust.planner.kept import Kept

from .. import gradients
from ..interop import View, library_of
from ..products import output_array
from .glances import glance
from .operands import Operands
from .routines import Routine, routine_for

__all__ = ["Routine", "evaluate", "explain", "glance", "shortcut_for"]

_shortcuts: Kept[Routine | None] = Kept()


def evaluate(formula: Formula, operands: Mapping[str, Any], out: Any = None) -> Any:
    """A `Tensor` if the result is sparse, and else an array of the operands' library.

    An operand is a tensor, another library's array or, for an immediate access, a number.
    """
    if out is None and (seen := glance(operands.values())):
        kinds, held = seen
        if (key := (formula, *operands, *kinds)) not in _shortcuts:
            _shortcuts.add(key, shortcut_for(formula, operands))
        if routine := _shortcuts.get(key):
            return routine(dict(zip(operands, held)))
    if formula.format and _is_sum(formula):
        whole = evaluate(replace(formula, format=formula.format.parts[-1]), operands, out)
        return whole.convert(formula.format)
    if gradients.wanted(*operands.values(), out):
        if out is not None:
            raise ValueError("gradients cannot be recorded with out=; use the returned result")
        return gradients.evaluate(formula, operands)
    given = Operands(formula, operands)
    library = given.library
    with library.working():
        routine = routine_for(formula, given)
        if out is None:
            return routine(given.held)
        if isinstance(result := routine.run(given.held), View):
            raise TypeError('out takes a dense result; leave it out, or pass format="dense"')
        output_array(out, result.shape, library)
        out[...] = library_of(out).adopt(result)
    return out


def shortcut_for(formula: Formula, operands: Mapping[str, Any]) -> Routine | None:
    """The routine for all operands that look as these do at a glance, if one serves them all."""
    given = Operands(formula, operands)
    return None if _is_sum(formula) or given.needs_skews else routine_for(formula, given)


def _is_sum(formula: Formula) -> bool:
    return formula.format is not None and len(formula.format.parts) > 1


def explain(
    formula: Formula, operands: Mapping[str, Any], target: Target
) -> tuple[list[str], list[Kernel]]:
    """Each step in words, and the kernels for a target. The steps run, for what they pass on."""
    given = Operands(formula, operands)
    with given.library.working():
        return routine_for(formula, given).explain(given, target)
