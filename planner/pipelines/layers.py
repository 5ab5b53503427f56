"""A pruned layer's product as a program for a CPU.

Tokens are taken a band at a time, so that the part of the input in use stays near the core. A
program takes the addresses of the weight's values, the input, the bias and the output.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, TypeAlias

from ust.codegen.cpu import launch
from ust.codegen.expression import Access, Apply, Assignment, Expression, Reduce
from ust.codegen.lowering.fusing import size_name
from ust.codegen.lowering.operands import stride_name, window_names
from ust.codegen.stages import Late, Place, Stage
from ust.codegen.target import host
from ust.formats.axes import Dimension
from ust.formats.dtypes import Array, DType, accumulator_type
from ust.formats.storage import Storage

from .. import memory
from ..cpu_program import CpuProgram
from ..problem import Hints, Problem
from ..program import SCRATCH
from ..strategy import choose
from ..threads import get_num_threads
from .tiling import Tiler

Run: TypeAlias = Callable[[int, int, int, int], None]

BAND = 128  # tokens or pixels
_CAPACITIES = (1, 8, 16, 32, 64, BAND)
INPUTS = ("weight", "x", "bias", "out")
TOKEN, OUTPUT, INPUT = map(Dimension, "tij")
_SHARE, _GRAIN = 64, 16  # the most tokens that a thread takes by itself, and their unit
_LIGHT = 400  # entries for each row and column
# The number of tokens, how many make a tile, and how far apart the input's features are.
_LATE = window_names(TOKEN)[1], size_name(TOKEN), stride_name("x_val", 1)
_FAR = 2**31 - 1  # elements: beyond any such distance, and on no vector's boundary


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

    @property
    def can_be_tiled(self) -> bool:
        return not any(level.interleaves for level in self.weight.format.levels)

    def problem(self, x: Access, out: Access, layouts: dict[str, Array]) -> Problem:
        value: Expression = Reduce(Apply("mul", (Access("weight", (OUTPUT, INPUT)), x)), (INPUT,))
        if self.bias is not None:
            value = Apply("add", (value, Access("bias", (OUTPUT,))))
            layouts = layouts | {"bias": memory.layout(self.weight.shape[:1], self.bias, [0])}
        storages = {"weight": self.weight} | dense_storages(**layouts)
        # No branch predictor learns the rows of a whole model, and no cache keeps them.
        hints = self.hints._replace(masked_tail=True, streamed=True)
        return Problem(Assignment(out, value, self.compute), storages, hints)


def dense_storages(**layouts: Array) -> dict[str, Storage]:
    return {name: Storage.dense(layout) for name, layout in layouts.items()}


class OverTokens:
    """`out[t, i] = sum[j](weight[i, j] * x[t, j]) + bias[i]`, for any number of tokens.

    Planning takes a hundred times as long as a small product, so a few programs serve them all:
    each is made for some capacity, and a call says how much of it to use. An input that is
    `by_feature` is the transpose of a matrix in C order.
    """

    def __init__(self, layer: Layer, by_feature: bool) -> None:
        self._layer, self._by_feature, self._threads = layer, by_feature, get_num_threads()
        self._programs: dict[int | None, Callable[..., None]] = {}
        # Threads that take tokens of their own hand each other nothing, but each reads the whole
        # weight. That pays if the product is light for its input and output.
        is_light = layer.weight.val.size <= _LIGHT * sum(layer.weight.shape)
        self._divides = self._threads > 1 and is_light and layer.can_be_tiled

    def bind(self, tokens: int) -> Run:
        return self._bind(tokens, tokens if self._by_feature else 1)

    def _bind(self, tokens: int, apart: int) -> Run:
        threads, itemsize = self._threads, self._layer.dtype.itemsize
        share = -(-tokens // (threads * _GRAIN)) * _GRAIN
        divides = self._divides and share > _GRAIN and tokens > (threads - 1) * min(share, _SHARE)
        band = threads * _SHARE if divides else BAND
        if tokens <= band:
            capacity = None if divides else next(each for each in _CAPACITIES if tokens <= each)
            if capacity not in self._programs:
                self._programs[capacity] = (
                    self._by_rows(capacity) if capacity else self._by_tokens()
                )
            return partial(self._programs[capacity], tokens, share, apart)
        whole, rest = divmod(tokens, band)
        bands = [self._bind(band, apart)] * whole + ([self._bind(rest, apart)] if rest else [])
        outputs, inputs = self._layer.weight.shape
        written = band * outputs * itemsize
        read = band * itemsize * (1 if self._by_feature else inputs)

        def run(values: int, x: int, bias: int, out: int) -> None:
            for n, each in enumerate(bands):
                each(values, x + n * read, bias, out + n * written)

        return run

    def _problem(self, tokens: int) -> Problem:
        layer = self._layer
        out, x = (memory.layout((tokens, n), layer.dtype, [0, 1]) for n in layer.weight.shape)
        if self._by_feature:
            x = memory.without_data(x.shape, x.dtype, (x.itemsize, _FAR * x.itemsize))
        accesses = Access("x", (TOKEN, INPUT)), Access("out", (TOKEN, OUTPUT))
        return layer.problem(*accesses, {"x": x, "out": out})

    def _by_rows(self, capacity: int) -> Callable[..., None]:
        problem = self._problem(capacity)
        program = CpuProgram(problem, choose(problem, host()), (*_LATE, *INPUTS))
        program.steps = [step._replace(stage=_limited(step.stage)) for step in program.steps]
        return program.compile()

    def _by_tokens(self) -> Callable[..., None]:
        tiler = tiler_for({TOKEN: _SHARE})
        tiler.expand(self._problem(self._threads * _SHARE))
        stage, nbytes = tiled_stage(tiler, {name: Place(name) for name in INPUTS})
        native = launch.prepare([_limited(stage)], [SCRATCH, *_LATE, *INPUTS], False)
        return lambda *inputs: native(memory.scratch(nbytes), *inputs)


def tiler_for(tiles: Mapping[Dimension, int]) -> Tiler:
    def hoist(*_: object) -> NoReturn:
        raise AssertionError("a layer's only dense factor varies from tile to tile")

    return Tiler(tiles, host(), hoist)


def tiled_stage(tiler: Tiler, places: Mapping[str, Place]) -> tuple[Stage, int]:
    """The stage, and the bytes of scratch memory that its workspaces take."""
    storages = {
        name: each for problem, *_ in tiler.parts for name, each in problem.storages.items()
    }
    places, start = dict(places), 0
    for name, nbytes in tiler.workspaces.items():
        places[name] = Place(SCRATCH, start // storages[name].val.itemsize)
        start += nbytes * tiler.threads
    return tiler.steps(places)[0].stage, start


def _limited(stage: Stage) -> Stage:
    """A stage for which each call may lower some scalars."""
    late = {name: Late(name, stage.scalars[name]) for name in _LATE if name in stage.scalars}
    return stage._replace(scalars={**stage.scalars, **late})
