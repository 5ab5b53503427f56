"""A formula's steps, each with a way to run it on named tensors."""

import logging
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ust.codegen.kernel.nodes import Kernel
from ust.codegen.target import Cpu, Target
from ust.formats.devices import module_of
from ust.planner.formulas.decomposition import decompose
from ust.planner.formulas.formula import Formula
from ust.planner.formulas.steps import Convert

from .. import binding
from ..gpu_products import is_deterministic
from ..interop import View
from ..interop.threads import follow_torch
from .operands import Held, Operands
from .runners import runner_for

_MOST_ROUTINES = 1024
_log = logging.getLogger("ust")
_routines: dict[Hashable, "Routine"] = {}
binding.on_forget.append(_routines.clear)


def routine_for(formula: Formula, operands: Operands) -> "Routine":
    library = operands.library
    deterministic = library.device is not None and is_deterministic()
    key: Any = formula, library, deterministic, operands.key()
    if (routine := _routines.get(key)) is None:
        if len(_routines) >= _MOST_ROUTINES:
            _routines.clear()
        routine = _routines[key] = Routine(formula, operands, deterministic)
    return routine


class Routine:
    def __init__(
        self, formula: Formula, operands: Operands, deterministic: bool, exact: bool = False
    ) -> None:
        self.formula, self.deterministic, library = formula, deterministic, operands.library
        self.steps, self.result, self.fills_gaps = decompose(
            formula, operands.described(), library.device is not None, deterministic, exact
        )
        self._exact: Routine | None = None
        self.runners = [runner_for(step, library, deterministic) for step in self.steps]
        # Each tensor is let go after the last step that reads it.
        last = {name: n for n, runner in enumerate(self.runners) for name in runner.reads}
        self.spent = [
            [name for name, when in last.items() if when == n and name != self.result]
            for n in range(len(self.steps))
        ]
        _log.debug("planned %s in %d steps", formula, len(self.steps))

    def run(self, operands: Operands) -> Held:
        follow_torch(operands.library)
        held = dict(operands.held) if self.fills_gaps else operands.held
        for runner, spent in zip(self.runners, self.spent):
            held[runner.result] = runner(held)
            for name in spent:
                del held[name]
        result = held[self.result]
        if self.fills_gaps and _has_nan(result):
            self._exact = self._exact or Routine(self.formula, operands, self.deterministic, True)
            return self._exact.run(operands)
        if isinstance(result, View) and result.library is not operands.library:
            return replace(result, library=operands.library)
        return result

    def explain(self, operands: Operands, target: Target) -> tuple[list[str], list[Kernel]]:
        lines: list[str] = []
        kernels: list[Kernel] = []
        steps, library = self.steps, operands.library
        if isinstance(target, Cpu) != (library.device is None):
            on_gpu = not isinstance(target, Cpu)
            steps = decompose(self.formula, operands.described(), on_gpu, self.deterministic).steps
        held: dict[str, Any] = dict(operands.held)
        for n, step in enumerate(steps, 1):
            runner = runner_for(step, library, self.deterministic)
            own_lines, own_kernels = runner.explain(held, target)
            lines, kernels = lines + own_lines, kernels + own_kernels
            if n < len(steps) or isinstance(step, Convert):
                held[runner.result] = runner(held)
        return lines, kernels


def _has_nan(result: Held) -> bool:
    values = result.storage.val if isinstance(result, View) else result
    return bool(module_of(values).isnan(values).any())
