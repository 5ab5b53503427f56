"""Gradients through torch's autograd. Only the modules that need torch import it."""

import sys
from collections.abc import Mapping
from typing import Any

from ust.planner.formula import Formula

__all__ = ["evaluate", "wanted"]


def wanted(*operands: Any) -> bool:
    """Whether torch is recording, and some operand requires a gradient."""
    if (torch := sys.modules.get("torch")) is not None:
        for operand in operands:
            if getattr(operand, "requires_grad", False):
                return torch.is_grad_enabled()
    return False


def evaluate(formula: Formula, operands: Mapping[str, Any]) -> Any:
    """As `ust.evaluation.evaluate`, and recorded by torch. A dense result is torch's."""
    raise NotImplementedError("the tensor requires a gradient, which ust does not compute yet")
