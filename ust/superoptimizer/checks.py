"""The two checks of compiled code: against float64 on the real operands, and on hard inputs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ust.codegen.expression import Stored, masked, nodes
from ust.codegen.kernel.operators import converted
from ust.codegen.schedule import ScheduleError
from ust.formats.devices import device_name
from ust.formats.dtypes import Array, DType, accumulator_type, is_bfloat16
from ust.formats.format import as_format
from ust.planner import memory
from ust.planner.formulas.formula import Formula
from ust.superopt.costs import Sizes
from ust.superopt.fields import random_pattern
from ust.superopt.guards import unguarded, wide
from ust.superopt.interpreter import Interpreter, Operand, Reals, widened
from ust.superopt.sgraph import SGraph

from ..creation import asarray, from_coords
from ..evaluation import evaluate
from ..tensor import Tensor
from .execution import Executable
from .problems import Problem, axis_order, by_rows

_LEEWAY = 32  # times the error of the program as written
_SIDES = 37, 19, 11, 7, 5, 3, 2  # of the small operands
_MOST_POINTS = 2**17  # of the widest nest of loops over them
_TILE = 4
_MOST_BYTES = memory.PHYSICAL / 32  # of intermediates, before they are widened
_HARD: dict[str, Callable[[Array], Array]] = {
    "ordinary values": lambda normal: normal,
    "positive values": lambda normal: abs(normal) / 2 + 0.1,
    "large values": lambda normal: 100 * normal,
    "values that cancel": lambda normal: normal + 1000,
}


def _values(result: Any) -> Array:
    """On the host, and only the stored ones of a sparse result."""
    tensor = asarray(result).to("cpu")
    return tensor.to_numpy() if tensor.format.is_strided else tensor.val


def _epsilon(dtype: DType) -> float:
    if is_bfloat16(dtype):
        return 2.0**-7
    return float(np.finfo(dtype).eps) if dtype.kind in "fc" else 0.0


def _distance(found: Array, expected: Array) -> float:
    """The greatest, where `expected` is finite."""
    finite = np.isfinite(expected)
    if expected.dtype.kind not in "fc":
        return float((found != expected).any())
    gaps = abs(found.astype(expected.dtype)[finite] - expected[finite])
    return float(np.nan_to_num(gaps, nan=math.inf).max(initial=0))


def _scale(values: Array) -> float:
    return _distance(np.zeros_like(values), values)


def objection(executable: Executable, hard: "HardInputs") -> str:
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
        formula = Formula(value, indices, widened(result.dtype), format, result.pattern)
        expected = _values(evaluate(formula, operands))
        tolerance = 4 * max(_epsilon(accumulator_type(result.dtype)) ** 0.5, _epsilon(result.dtype))
        if _distance(_values(found).reshape(expected.shape), expected) > tolerance * _scale(
            expected
        ):
            return False
    return results is not None


class HardInputs:
    """Small operands with an empty row, and the results that NumPy gives for the program."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.random = problem, np.random.default_rng(0)
        program = problem.program
        rank = max(len(node.free) for each in program.results for node in nodes(each.value))
        side = next((each for each in _SIDES if each**rank <= _MOST_POINTS), 1)
        self.extents = {domain: min(extent, side) for domain, extent in problem.extents.items()}
        self.shapes = {
            name: program.shape(name, self.extents)
            for name in program.operands
            if name in problem.described
        }
        self.patterns = {
            name: random_pattern(self.shapes[name], self.random) for name in program.sparse
        }

    def failure(self, plan: SGraph) -> str | None:
        """The kind of input, if any, on which the plan is less accurate than the program."""
        executable = None
        for kind, operands, bounds in self._cases:
            if executable is None:
                tiles = [dict.fromkeys(kernel.tiled, _TILE) for kernel in plan.kernels]
                executable = Executable(self.problem.with_operands(operands), plan, tiles)
            # After an alarm, the program runs as it is written.
            for found, (written, exact, allowed) in zip(executable(operands) or (), bounds):
                found = asarray(found).to_numpy()
                agrees = np.isfinite(found) | ~np.isfinite(written)
                agrees &= ~np.isfinite(found) | np.isfinite(exact) | np.isfinite(written)
                if (
                    not agrees.all()
                    or _distance(
                        found, np.where(np.isfinite(written), exact, written.astype(exact.dtype))
                    )
                    > allowed
                ):
                    return kind
        return None

    @cached_property
    def _cases(self) -> list[tuple[str, dict[str, Any], list[tuple[Array, Array, float]]]]:
        return [(kind, self._operands(each), self._bounds(each)) for kind, each in self._arrays()]

    def _arrays(self) -> Iterator[tuple[str, dict[str, Array]]]:
        for kind, transform in _HARD.items():
            yield kind, self._drawn(transform)
        for name in list(self.shapes)[:4]:
            arrays = self._drawn(_HARD["positive values"])
            if _epsilon(arrays[name].dtype):
                arrays[name].flat[self.random.integers(arrays[name].size)] = np.nan
                yield "a NaN", arrays

    def _drawn(self, transform: Callable[[Array], Array]) -> dict[str, Array]:
        arrays = {}
        for name, shape in self.shapes.items():
            dtype, normal = self.problem.described[name].dtype, self.random.standard_normal(shape)
            values = transform(normal) if _epsilon(dtype) else np.rint(2 * normal)
            if dtype.kind == "c":
                values = values + 1j * transform(self.random.standard_normal(shape))
            arrays[name] = converted(np.array(values), dtype)
        return arrays

    def _operands(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        """On the device of the real ones, and stored in the same order."""
        operands = dict(self.problem.given)
        for name, array in arrays.items():
            if (stored := self.patterns.get(name)) is None:
                tensor: Tensor = asarray(array)
            else:
                format = by_rows(axis_order(self.problem.format(name)))
                tensor = from_coords(np.array(stored.nonzero()), array[stored], array.shape, format)
            operands[name] = tensor.to(device_name(self.problem.library.device))
        return operands

    def _bounds(self, arrays: Mapping[str, Array]) -> list[tuple[Array, Array, float]]:
        """For each result: as written, in float64, and how far from that a plan may be."""
        written, exact = self._results(arrays, False), self._results(arrays, True)
        # One run can be lucky, so the yardstick also has what a rounding of the inputs would do.
        nearby = [
            self._results({k: self._nudged(v) for k, v in arrays.items()}, True) for _ in range(2)
        ]
        bounds = []
        for result, own, best, *others in zip(
            self.problem.program.results, written, exact, *nearby
        ):
            usable = np.where(np.isfinite(own), best, own.astype(best.dtype))
            error = max(_distance(each, usable) for each in (own, *others))
            bounds.append((own, best, _LEEWAY * (error + _epsilon(result.dtype) * _scale(usable))))
        return bounds

    def _nudged(self, array: Array) -> Array:
        if not (step := _epsilon(accumulator_type(array.dtype))):
            return array
        return array.astype(widened(array.dtype)) * (
            1 + step * self.random.uniform(-1, 1, array.shape)
        )

    def _results(self, arrays: Mapping[str, Array], is_wide: bool) -> Sequence[Array]:
        operands = {
            name: Operand(np.asarray(each))
            for name, each in self.problem.given.items()
            if name not in self.problem.described
        }
        operands |= {
            name: Operand(array, self.patterns.get(name)) for name, array in arrays.items()
        }
        return Interpreter(Reals(is_wide), operands, self.extents).results(self.problem.program)
