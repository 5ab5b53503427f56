"""A pruned layer's product as a program for a CPU: over tokens, or over an image's patches.

Either is taken a band at a time, so that the part of it in use stays near the core. Programs take
the addresses of the weight's values, the input, the bias and the output.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ust.codegen.cpu import launch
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
from .program import SCRATCH
from .strategy import choose
from .threads import get_num_threads, is_brief
from .tiling import Tiler

Run: TypeAlias = Callable[[int, int, int, int], None]

BAND = 128  # tokens or pixels
_CAPACITIES = (1, 8, 16, 32, 64, BAND)
_INPUTS = ("weight", "x", "bias", "out")
_LIMIT = Buffer("limit", INT64)
_BAND, _TOKEN, _OUTPUT, _INPUT = map(Dimension, "btij")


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
        value: Expression = Reduce(
            Apply("mul", (Access("weight", (_OUTPUT, _INPUT)), x)), (_INPUT,)
        )
        if self.bias is not None:
            value = Apply("add", (value, Access("bias", (_OUTPUT,))))
            layouts = layouts | {"bias": memory.layout(self.weight.shape[:1], self.bias, [0])}
        storages = {"weight": self.weight} | _dense(**layouts)
        return Problem(Assignment(out, value, self.compute), storages, self.hints)


def _dense(**layouts: Array) -> dict[str, Storage]:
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
            program, limit = self._program(tokens), np.array(tokens, INT64)
            return lambda *addresses: program(limit, *addresses)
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
            accesses = Access("x", (_TOKEN, _INPUT)), Access("out", (_TOKEN, _OUTPUT))
            problem = layer.problem(*accesses, {"x": x, "out": out})
            program = CpuProgram(problem, choose(problem, host()), (_LIMIT.name, *_INPUTS))
            program.steps = [step._replace(stage=_limited(step.stage)) for step in program.steps]
            self._programs[capacity] = program.compile()
        return self._programs[capacity]


def _limited(stage: Stage) -> Stage:
    """A stage that leaves out the tokens past a number that each call gives."""
    stop = window_names(_TOKEN)[1]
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


def over_patches(layer: Layer, patches: Array) -> Run:
    """A convolution of one image, of which `patches[c, r, s, y, x]` is an overlapping view.

    A band of it is copied, which makes it a matrix whose rows are the weight's columns.
    """
    height, width = patches.shape[-2:]
    rows = min(range(1, max(1, BAND // width) + 1), key=lambda n: _band_cost(n, height, width))
    whole, rest = divmod(height, rows)
    groups = [_Bands(layer, patches, 0, rows, whole)] if whole else []
    if whole and (whole < get_num_threads() or groups[0].product.interleaving):
        groups = [_Bands(layer, patches, n * rows, rows, 1) for n in range(whole)]
    groups += [_Bands(layer, patches, whole * rows, rest, 1)] if rest else []
    stages = [stage for group in groups for stage in group.stages()]
    nbytes = max(group.scratch_bytes for group in groups)
    brief = is_brief(sum(group.product.work for group in groups))
    native = launch.prepare(stages, [SCRATCH, *_INPUTS], brief)
    return lambda *addresses: native(memory.scratch(nbytes), *addresses)


def _band_cost(rows: int, height: int, width: int) -> int:
    """In vectors. Each walk along the weight costs about as much as two more."""
    lanes, (whole, rest) = BAND // 8, divmod(height, rows)
    counts = [rows] * whole + [rest] * bool(rest)
    return sum(-(-count * width // lanes) + 2 for count in counts) + bool(rest)


class _Bands:
    """Equal bands of rows, from the `first`. Threads take one at a time, or share the only one."""

    def __init__(self, layer: Layer, patches: Array, first: int, rows: int, count: int) -> None:
        channels, tall, wide, height, width = patches.shape
        (outputs, inputs), pixels, dtype = layer.weight.shape, rows * width, layer.compute
        size, down, lanes = layer.dtype.itemsize, patches.strides[-2], host().lanes(dtype)
        self.count, self.scratch_bytes = count, 0
        self.places = {name: Place(name) for name in (*_INPUTS, SCRATCH)}
        self.places |= {"x": Place("x", first * down // size), "out": Place("out", first * width)}
        matrix = memory.padded_layout((inputs, pixels), dtype, [0, 1], lanes)
        (row, element), self.band_bytes = matrix.strides, memory.span(matrix)

        # Both nests use one buffer and its strides. The product's three axes are the copy's first
        # three, of which two run on through all the taps and all the pixels.
        b, c, r, s, y, x = _BAND, *map(Dimension, "crsyx")
        strides = 0, row, element, tall * wide * row, wide * row, width * element
        copied = memory.without_data((count, wide, width, channels, tall, rows), dtype, strides)
        image = memory.without_data(
            (count, channels, tall, wide, rows, width), layer.dtype, (rows * down, *patches.strides)
        )
        copy = Assignment(
            Access("band", (b, s, x, c, r, y)), Access("x", (b, c, r, s, y, x)), dtype
        )
        self.copy = Problem(copy, _dense(band=copied, x=image))

        band = memory.without_data((count, inputs, pixels), dtype, strides[:3])
        out = memory.without_data(
            (count, outputs, pixels), layer.dtype, (pixels * size, height * width * size, size)
        )
        accesses = Access("band", (b, _INPUT, _TOKEN)), Access("out", (b, _OUTPUT, _TOKEN))
        tile = min(-(-pixels // lanes), layer.hints.tile or BAND)
        layer = replace(layer, hints=layer.hints._replace(tile=tile))
        self.product = layer.problem(*accesses, {"band": band, "out": out})

    def stages(self) -> Iterator[Stage]:
        if self.count > 1:
            tiler = Tiler({_BAND: 1}, host(), _nothing_to_hoist)
            tiler.workspaces["band"] = self.band_bytes
            tiler.expand(self.copy)
            tiler.expand(self.product)
            for name, nbytes in tiler.workspaces.items():
                self._reserve(name, nbytes * tiler.threads)
            yield tiler.steps(self.places)[0].stage
            return
        copy, product = (
            CpuProgram(each, replace(choose(each, host()), packed={}), [*_INPUTS, "band"])
            for each in (self.copy, self.product)
        )
        self.scratch_bytes = product.scratch_bytes
        self._reserve("band", self.band_bytes)
        for *_, stage in (*copy.steps, *product.steps):
            yield stage._replace(
                buffers={name: self._moved(at) for name, at in stage.buffers.items()}
            )

    def _reserve(self, name: str, nbytes: int) -> None:
        itemsize = self.product.assignment.dtype.itemsize
        self.places[name] = Place(SCRATCH, self.scratch_bytes // itemsize)
        self.scratch_bytes += nbytes

    def _moved(self, place: Any) -> Any:
        if isinstance(place, list):
            return list(map(self._moved, place))
        if not isinstance(place.memory, str) or place.memory not in self.places:
            return place
        start = self.places[place.memory]
        return start._replace(offset=start.offset + place.offset)


def _nothing_to_hoist(*_: object) -> NoReturn:
    raise AssertionError("the only dense factor is the band's own")
