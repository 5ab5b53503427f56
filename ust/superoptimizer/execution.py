"""An sGraph with its tile sizes bound, as a function of users' operands."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from ust.codegen.expression import nodes
from ust.formats.axes import Dimension
from ust.formats.dtypes import DType, accumulator_type, double_type
from ust.planner.formulas.formula import Formula
from ust.planner.pipelines.fusion import Fusion
from ust.superopt.algebra import Cancelling
from ust.superopt.guards import guarded
from ust.superopt.program import shape_of
from ust.superopt.sgraph import Kernel, SGraph
from ust.superopt.steps import Step

from ..evaluation import evaluate
from ..evaluation.fused import Fused, Planned
from ..interop import library_of
from ..tensor import Tensor
from .problems import Problem

Operands = Mapping[str, Any]
Tiles = Mapping[Dimension, int]
# It gives what it has made, by name, and whether it raised an alarm.
Segment = Callable[[Operands, Operands], tuple[dict[str, Any], bool]]


class Executable:
    """`tiles` has the sizes for each kernel."""

    def __init__(self, problem: Problem, plan: SGraph, tiles: Sequence[Tiles]) -> None:
        self.problem, self.plan, self.tiles = problem, plan, tiles
        self._names = [each.output.operand for each in problem.program.results]
        self._segments = self._segmented(is_widened=False)

    def __call__(self, operands: Operands, poisoned: bool = False) -> list[Any] | None:
        """The program's results; or None if a value was not finite, where rewrites may show."""
        operands, out = self.problem.prepared(operands), self._poison() if poisoned else {}
        return self._run(self._segments, operands, out) or self._run(self._widened, operands, out)

    def __str__(self) -> str:
        lines = [f"convert {name} to {format}" for name, format in self.problem.formats.items()]
        lines += (kernel.text(tiles) for kernel, tiles in zip(self.plan.kernels, self.tiles))
        return "\n".join(lines)

    @property
    def summary(self) -> str:
        """How many steps each kernel has, and its tile."""
        kernels = []
        for kernel, tiles in zip(self.plan.kernels, self.tiles):
            tile = f" in {'x'.join(map(str, tiles.values()))}" if tiles else ""
            kernels.append("library" if kernel.library else f"{len(kernel.steps)}{tile}")
        return f"steps {' + '.join(kernels)}" + ", converting" * bool(self.problem.formats)

    @property
    def fusions(self) -> list[Fusion]:
        """The whole plan, for a caller who runs it among other kernels and heeds its alarm."""
        return [_fusion(*each, is_widened=False) for each in zip(self.plan.kernels, self.tiles)]

    def _run(self, segments: list[Segment], operands: Operands, out: Operands) -> list[Any] | None:
        known = dict(operands)
        for segment in segments:
            made, alarm = segment(known, out)
            if alarm:
                return None
            known |= made
        return [self._adopted(known[name]) for name in self._names] if segments else None

    def _adopted(self, result: Any) -> Any:
        """A segment may have read none of the operands whose library the results follow."""
        library = self.problem.library
        if isinstance(result, Tensor) or (own := library_of(result)) is library:
            return result
        return library.adopt(own.array(result))

    @cached_property
    def _widened(self) -> list[Segment]:
        """What runs once a guard has tripped, if there is a wider type to run in."""
        assignments = (step.assignment for step in self.plan.steps)
        narrow = (each.value for each in assignments if double_type(each.dtype) != each.dtype)
        guards = any(isinstance(node, Cancelling) for value in narrow for node in nodes(value))
        return self._segmented(is_widened=True) if guards else []

    def _segmented(self, is_widened: bool) -> list[Segment]:
        """Each run of generated kernels is one call, and so is each library product."""
        segments: list[Segment] = []
        sparse = {name: name for name in self.problem.program.sparse}
        rest = list(self.plan.steps)
        tiled = zip(self.plan.kernels, self.tiles)
        for by_library, group in groupby(tiled, lambda pair: pair[0].library):
            pairs = list(group)
            steps = [step for kernel, _ in pairs for step in kernel.steps]
            del rest[: len(steps)]
            wanted = {*self._names, *(name for step in rest for name in step.inputs)}
            kept = (step for step in steps if by_library or step.name in wanted)
            types = {step.name: self._stored_as(step, is_widened) for step in kept}
            if by_library:
                segments += (Planned(step.assignment, types[step.name]) for step in steps)
                continue
            fusions = [_fusion(kernel, tiles, is_widened) for kernel, tiles in pairs]
            segments.append(Fused(fusions, types, dict(sparse)))
            sparse |= {x.name: x.name for x in steps if x.assignment.pattern and x.name in types}
        return segments

    def _stored_as(self, step: Step, is_widened: bool) -> DType:
        is_wide = is_widened and step.name not in self._names
        return double_type(step.stored_as) if is_wide else step.stored_as

    def _poison(self) -> dict[str, Any]:
        library, out = self.problem.library, {}
        for result in self.problem.program.results:
            if result.pattern is None:
                layout = np.empty(shape_of(result.output, self.problem.extents), result.dtype)
                out[result.output.operand] = array = library.allocator(layout)()
                with library.working():
                    is_inexact = accumulator_type(result.dtype).kind in "fc"
                    library.array(array).fill(np.nan if is_inexact else 85)
        return out


def _fusion(kernel: Kernel, tiles: Tiles, is_widened: bool) -> Fusion:
    assignments = (guarded(step.assignment, is_widened) for step in kernel.steps)
    return Fusion(tuple(assignments), tuple(tiles.items()))


def results_of(
    formulas: Sequence[Formula], executable: Executable | None, operands: Operands
) -> list[Any]:
    """The planner takes whatever the plan leaves, and everything after an alarm."""
    found = executable(operands) if executable else None
    if found is not None and len(found) == len(formulas):
        return found
    made = dict(zip(executable.problem.searched, found)) if executable and found else {}
    return [made[n] if n in made else evaluate(x, operands) for n, x in enumerate(formulas)]
