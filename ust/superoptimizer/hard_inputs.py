"""Small operands on which a careless rewrite loses accuracy, and the error that is allowed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ust.codegen.expression import nodes
from ust.codegen.kernel.operators import converted
from ust.formats.devices import device_name
from ust.formats.dtypes import Array, accumulator_type, double_type
from ust.superopt.fields import random_pattern
from ust.superopt.interpreter import Interpreter, Operand, Reals
from ust.superopt.sgraph import SGraph

from ..creation import asarray, from_coords
from ..tensor import Tensor
from .distances import distance, epsilon, scale
from .execution import Executable
from .problems import Problem, axis_order, by_rows

_LEEWAY = 32  # times the error of the program as written
_SIDES = 37, 19, 11, 7, 5, 3, 2  # of the small operands
_MOST_POINTS = 2**17  # of the widest nest of loops over them
_TILE = 4
_HARD: dict[str, Callable[[Array], Array]] = {
    "ordinary values": lambda normal: normal,
    "positive values": lambda normal: abs(normal) / 2 + 0.1,
    "large values": lambda normal: 100 * normal,
    "values that cancel": lambda normal: normal + 1000,
}


class _Bound(NamedTuple):
    """For one result."""

    written: Array  # what the program gives, in its own types
    exact: Array  # the same in doubles
    allowed: float

    def admits(self, found: Array) -> bool:
        """It may be finite where the program is not, but only if the exact result is."""
        is_finite, was_finite = np.isfinite(found), np.isfinite(self.written)
        plausible = np.where(is_finite, was_finite | np.isfinite(self.exact), ~was_finite)
        target = _where_finite(self.written, self.exact)
        return bool(plausible.all()) and distance(found, target) <= self.allowed


def _where_finite(written: Array, exact: Array) -> Array:
    return np.where(np.isfinite(written), exact, written.astype(exact.dtype))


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
            for found, bound in zip(executable(operands) or (), bounds):
                if not bound.admits(asarray(found).to_numpy()):
                    return kind
        return None

    @cached_property
    def _cases(self) -> list[tuple[str, dict[str, Any], list[_Bound]]]:
        return [(kind, self._operands(each), self._bounds(each)) for kind, each in self._arrays()]

    def _arrays(self) -> Iterator[tuple[str, dict[str, Array]]]:
        for kind, transform in _HARD.items():
            yield kind, self._drawn(transform)
        for name in list(self.shapes)[:4]:
            arrays = self._drawn(_HARD["positive values"])
            if epsilon(arrays[name].dtype):
                arrays[name].flat[self.random.integers(arrays[name].size)] = np.nan
                yield "a NaN", arrays

    def _drawn(self, transform: Callable[[Array], Array]) -> dict[str, Array]:
        arrays = {}
        for name, shape in self.shapes.items():
            dtype, normal = self.problem.described[name].dtype, self.random.standard_normal(shape)
            values = transform(normal) if epsilon(dtype) else np.rint(2 * normal)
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

    def _bounds(self, arrays: Mapping[str, Array]) -> list[_Bound]:
        written, exact = self._results(arrays, False), self._results(arrays, True)
        # One run can be lucky, so the yardstick also has what a rounding of the inputs would do.
        nudged = ({name: self._nudged(each) for name, each in arrays.items()} for _ in range(2))
        nearby = [self._results(each, True) for each in nudged]
        bounds = []
        for n, result in enumerate(self.problem.program.results):
            target = _where_finite(written[n], exact[n])
            error = max(distance(run[n], target) for run in (written, *nearby))
            allowed = _LEEWAY * (error + epsilon(result.dtype) * scale(target))
            bounds.append(_Bound(written[n], exact[n], allowed))
        return bounds

    def _nudged(self, array: Array) -> Array:
        if not (step := epsilon(accumulator_type(array.dtype))):
            return array
        factors = 1 + step * self.random.uniform(-1, 1, array.shape)
        return array.astype(double_type(array.dtype)) * factors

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
