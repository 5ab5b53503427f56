"""A pruned layer's product as a program for a CPU.

Tokens are taken a band at a time, so that the part of the input in use stays near the core. A
program takes the addresses of the weight's values, the input, the bias and the output.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TypeAlias

import numpy as np

from ust.codegen.expression import Access, Apply, Assignment, Expression, Reduce
from ust.codegen.kernel.algebra import load
from ust.codegen.kernel.builder import parameter
from ust.codegen.kernel.nodes import ZERO, Buffer, Define, Kernel
from ust.codegen.lowering.operands import window_names
from ust.codegen.stages import Place, Stage
from ust.codegen.target import host
from ust.formats.axes import Dimension
from ust.formats.dtypes import INT64, Array, DType, accumulator_type
from ust.formats.storage import Storage

from . import memory
from .cpu_program import CpuProgram
from .problem import Hints, Problem
from .strategy import choose

Run: TypeAlias = Callable[[int, int, int, int], None]

BAND = 128  # tokens or pixels
_CAPACITIES = (1, 8, 16, 32, 64, BAND)
INPUTS = ("weight", "x", "bias", "out")
_LIMIT = Buffer("limit", INT64)
TOKEN, OUTPUT, INPUT = map(Dimension, "tij")


@dataclass(frozen=True, eq=False)
class Layer:
    """`weight` has a row for each output. Of its values, only the layout counts."""

    weight: Storage
    hints: Hints
    dtype: DType  # of the input and the output
    bias: DType | None

    @property
    def compute(self) -> DType:
        wider = max(self.dtype, self.weight.val.dtype, key=lambda dtype: dtype.itemsize)
        return accumulator_type(wider)

    def problem(self, x: Access, out: Access, layouts: dict[str, Array]) -> Problem:
        value: Expression = Reduce(Apply("mul", (Access("weight", (OUTPUT, INPUT)), x)), (INPUT,))
        if self.bias is not None:
            value = Apply("add", (value, Access("bias", (OUTPUT,))))
            layouts = layouts | {"bias": memory.layout(self.weight.shape[:1], self.bias, [0])}
        storages = {"weight": self.weight} | dense_storages(**layouts)
        # No branch predictor learns the rows of a whole model.
        hints = self.hints._replace(masked_tail=True)
        return Problem(Assignment(out, value, self.compute), storages, hints)


def dense_storages(**layouts: Array) -> dict[str, Storage]:
    return {name: Storage.dense(layout) for name, layout in layouts.items()}


class OverTokens:
    """`out[t, i] = sum[j](weight[i, j] * x[t, j]) + bias[i]`, for any number of tokens.

    Planning takes a hundred times as long as a small product, so a few programs serve them all.
    """

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._programs: dict[int, Callable[..., None]] = {}

    def bind(self, tokens: int) -> Run:
        if tokens <= BAND:
            return partial(self._program(tokens), np.array(tokens, INT64))
        whole, rest = divmod(tokens, BAND)
        bands = [self.bind(BAND)] * whole + [self.bind(count) for count in [rest] if count]
        written, read = (BAND * n * self._layer.dtype.itemsize for n in self._layer.weight.shape)

        def run(values: int, x: int, bias: int, out: int) -> None:
            for n, band in enumerate(bands):
                band(values, x + n * read, bias, out + n * written)

        return run

    def _program(self, tokens: int) -> Callable[..., None]:
        layer, capacity = self._layer, next(each for each in _CAPACITIES if tokens <= each)
        if capacity not in self._programs:
            out, x = (memory.layout((capacity, n), layer.dtype, [0, 1]) for n in layer.weight.shape)
            accesses = Access("x", (TOKEN, INPUT)), Access("out", (TOKEN, OUTPUT))
            problem = layer.problem(*accesses, {"x": x, "out": out})
            program = CpuProgram(problem, choose(problem, host()), (_LIMIT.name, *INPUTS))
            program.steps = [step._replace(stage=_limited(step.stage)) for step in program.steps]
            self._programs[capacity] = program.compile()
        return self._programs[capacity]


def _limited(stage: Stage) -> Stage:
    """A stage that leaves out the tokens past a number that each call gives."""
    stop = window_names(TOKEN)[1]
    return stage._replace(
        kernel=_with_limit(stage.kernel, stop),
        buffers={**stage.buffers, _LIMIT.name: Place(_LIMIT.name)},
        scalars={**stage.scalars, f"{stop}_at_most": stage.scalars[stop]},
    )


@lru_cache(maxsize=1024)
def _with_limit(kernel: Kernel, scalar: str) -> Kernel:
    old, given = parameter(scalar), parameter(f"{scalar}_at_most")
    parameters = _LIMIT, *(given if each == old else each for each in kernel.parameters)
    limit = Define(old, given.min(load(_LIMIT, ZERO)))
    return replace(kernel, parameters=parameters, body=(limit, *kernel.body))
