"""A formula's steps, each with a way to run it on named tensors."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ust.codegen.kernel.nodes import Kernel
from ust.codegen.target import Cpu, Target
from ust.formats.devices import module_of
from ust.planner.formulas.decomposition import decompose
from ust.planner.formulas.formula import Formula
from ust.planner.formulas.steps import Constant, Convert, Described, Step
from ust.planner.kept import Kept

from .. import tensor
from ..gpu_products import is_deterministic
from ..interop import Library, View
from .operands import Held, Operands
from .runners import runner_for

_log = logging.getLogger("ust")
_routines: Kept["Routine"] = Kept()


def routine_for(formula: Formula, operands: Operands) -> "Routine":
    library = operands.library
    deterministic = library.device is not None and is_deterministic()
    key: Any = formula, library, deterministic, operands.key()
    return _routines.get(key) or _routines.add(
        key, Routine(formula, operands.described(), library, deterministic)
    )


class Routine:
    def __init__(
        self,
        formula: Formula,
        described: Mapping[str, Described],
        library: Library,
        deterministic: bool,
        exact: bool = False,
    ) -> None:
        self.formula, self.described = formula, described
        self.library, self.deterministic = library, deterministic
        self.steps, self.result, self.fills_gaps = decompose(
            formula, described, library.device is not None, deterministic, exact
        )
        self._constants = _constants_of(self.steps)
        working = (step for step in self.steps if not isinstance(step, Constant))
        runners = [runner_for(step, library, deterministic) for step in working]
        # Each tensor is let go after the last step that reads it.
        last = {name: each for each in runners for name in each.reads if name != self.result}
        self._course = [
            (each.run, each.result, [name for name in each.reads if last.get(name) is each])
            for each in runners
        ]
        _log.debug("planned %s in %d steps", formula, len(self.steps))

    def __call__(self, held: dict[str, Held]) -> Any:
        """The result as users get it."""
        with self.library.working():
            result = self.run(held)
            return tensor.Tensor(result) if isinstance(result, View) else self.library.adopt(result)

    def run(self, operands: dict[str, Held]) -> Held:
        """It takes the dictionary for its own."""
        held = operands | self._constants if self.fills_gaps or self._constants else operands
        for run, name, spent in self._course:
            held[name] = run(held)
            for each in spent:
                held.pop(each, None)
        result = held[self.result]
        if self.fills_gaps and _has_nan(result):
            return self._exact.run(operands)
        if isinstance(result, View) and result.library is not self.library:
            return replace(result, library=self.library)
        return result

    @cached_property
    def _exact(self) -> "Routine":
        return Routine(self.formula, self.described, self.library, self.deterministic, exact=True)

    def explain(self, operands: Operands, target: Target) -> tuple[list[str], list[Kernel]]:
        lines: list[str] = []
        kernels: list[Kernel] = []
        steps, library = self.steps, self.library
        if isinstance(target, Cpu) != (library.device is None):
            on_gpu = not isinstance(target, Cpu)
            steps = decompose(self.formula, self.described, on_gpu, self.deterministic).steps
        held: dict[str, Any] = operands.held | _constants_of(steps)
        for n, step in enumerate(steps, 1):
            if isinstance(step, Constant):
                lines.append(str(step))
                continue
            runner = runner_for(step, library, self.deterministic)
            own_lines, own_kernels = runner.explain(held, target)
            lines, kernels = lines + own_lines, kernels + own_kernels
            if n < len(steps) or isinstance(step, Convert):
                held[runner.result] = runner.run(held)
        return lines, kernels


def _constants_of(steps: Iterable[Step]) -> dict[str, Held]:
    constants = (step for step in steps if isinstance(step, Constant))
    return {step.result: np.array(step.value, np.int64) for step in constants}


def _has_nan(result: Held) -> bool:
    values = result.storage.val if isinstance(result, View) else result
    return bool(module_of(values).isnan(values).any())
