"""Evaluating a formula on users' operands: one look-up for its plan, and then its steps."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ust.codegen.kernel.nodes import Kernel
from ust.codegen.target import Target
from ust.planner.formulas.formula import Formula

from .. import gradients, tensor
from ..interop import View, library_of
from ..interop.transfers import common_device
from ..products import check_output
from .operands import Operands
from .routines import routine_for

__all__ = ["evaluate", "explain"]


def evaluate(formula: Formula, operands: Mapping[str, Any], out: Any = None) -> Any:
    """A `Tensor` if the result is sparse, and else an array of the operands' library.

    An operand is a tensor, another library's array or, for an immediate access, a number.
    """
    if formula.format is not None and len(formula.format.parts) > 1:
        whole = evaluate(replace(formula, format=formula.format.parts[-1]), operands, out)
        return whole.convert(formula.format)
    if gradients.wanted(*operands.values(), out):
        if out is not None:
            raise ValueError("gradients cannot be recorded with out=; use the returned result")
        return gradients.evaluate(formula, operands)
    given = Operands(formula, operands)
    library = given.library
    with library.working():
        result = routine_for(formula, given).run(given)
        if isinstance(result, View):
            if out is not None:
                raise TypeError('out takes a dense result; leave it out, or pass format="dense"')
            return tensor.Tensor(result)
        if out is None:
            return library.adopt(result)
        owner = library_of(out)
        common_device(operands=library.device, out=owner.device)
        owner.writable(out)
        check_output(owner.array(owner.native(out)), result.shape)
        out[...] = owner.adopt(result)
    return out


def explain(
    formula: Formula, operands: Mapping[str, Any], target: Target
) -> tuple[list[str], list[Kernel]]:
    """Each step in words, and the kernels for a target. The steps run, for what they pass on."""
    given = Operands(formula, operands)
    with given.library.working():
        return routine_for(formula, given).explain(given, target)
