"""A convolution as a pruned layer whose tokens are the patches of an image.

The patches are an overlapping view of the padded image. A band of them is copied, which makes it a
matrix whose rows are the weight's columns, just before the product reads it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import mul
from typing import NamedTuple

from ust.codegen.expression import Access, Assignment, Literal
from ust.codegen.schedule import Loop, Schedule
from ust.codegen.stages import Place, Stage
from ust.codegen.target import host
from ust.formats.axes import Dimension, as_quotient
from ust.formats.dtypes import Array

from .. import cpu_schedules, dense_schedules, memory
from ..cpu_program import CpuProgram
from ..overrides import Given
from ..problem import Problem
from ..program import SCRATCH
from ..splits import Split
from ..strategy import choose
from ..threads import get_num_threads
from .launching import native_call, relocated
from .layers import (
    BAND,
    INPUT,
    INPUTS,
    OUTPUT,
    TOKEN,
    Layer,
    Run,
    dense_storages,
    tiled_stage,
    tiler_for,
)

_BAND, _PADDED = Dimension("b"), "padded"


class Geometry(NamedTuple):
    """Each pair is for the height and the width."""

    channels: int
    image: Sequence[int]
    margins: Sequence[tuple[int, int]]  # before and after
    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    places: Sequence[int]  # of the kernel, and so the size of the result


def over_patches(layer: Layer, geometry: Geometry) -> Run:
    """For one image."""
    sizes = [size + sum(margins) for size, margins in zip(geometry.image, geometry.margins)]
    pads = any(map(any, geometry.margins))
    padded = memory.layout(
        (geometry.channels, *sizes), layer.compute if pads else layer.dtype, range(3)
    )
    plane, *pixel = padded.strides
    patches = memory.without_data(
        (geometry.channels, *geometry.kernel, *geometry.places),
        padded.dtype,
        (plane, *map(mul, geometry.dilation, pixel), *map(mul, geometry.stride, pixel)),
    )
    groups = list(_groups(layer, patches, _PADDED if pads else "x"))
    stages = [stage for group in groups for stage in group.stages()]
    start = max(group.scratch_bytes for group in groups)
    stages = [*(_padding(layer, geometry, padded, groups[0].count > 1) if pads else ()), *stages]
    places = {_PADDED: Place(SCRATCH, start // padded.itemsize)}
    nbytes, work = start + pads * memory.span(padded), sum(each.product.work for each in groups)
    native = native_call([_moved(stage, places) for stage in stages], INPUTS, nbytes, work)
    return lambda *addresses: native(memory.scratch(nbytes), *addresses)


def _padding(layer: Layer, geometry: Geometry, padded: Array, by_rows: bool) -> Iterator[Stage]:
    """Threads divide the image as the bands will, since memory that changes cores is slow."""
    image = memory.layout((geometry.channels, *geometry.image), layer.dtype, range(3))
    inside = memory.without_data(image.shape, padded.dtype, padded.strides)
    indices, ((top, _), (left, _)) = tuple(map(Dimension, "cyx")), geometry.margins
    clear = Assignment(Access(_PADDED, indices), Literal(0), layer.compute)
    copy = Assignment(Access(_PADDED, indices), Access("x", indices), layer.compute)
    split, corner = Split(indices[by_rows]), Place(_PADDED, top * padded.shape[2] + left)
    yield from _stages(_program(Problem(clear, dense_storages(padded=padded)), split), {})
    copying = _program(Problem(copy, dense_storages(padded=inside, x=image)), split)
    yield from _stages(copying, {_PADDED: corner})


def _groups(layer: Layer, patches: Array, source: str) -> Iterator["_Bands"]:
    height, width = patches.shape[-2:]
    rows = min(range(1, max(1, BAND // width) + 1), key=lambda n: _band_cost(n, height, width))
    whole, rest = divmod(height, rows)
    if whole >= get_num_threads() and layer.can_be_tiled:
        yield _Bands(layer, patches, source, 0, rows, whole)
    else:
        yield from (_Bands(layer, patches, source, n * rows, rows, 1) for n in range(whole))
    if rest:
        yield _Bands(layer, patches, source, whole * rows, rest, 1)


def _band_cost(rows: int, height: int, width: int) -> int:
    """In vectors. Each walk along the weight costs about as much as two more."""
    lanes, (whole, rest) = BAND // 8, divmod(height, rows)
    counts = [rows] * whole + [rest] * bool(rest)
    return sum(-(-count * width // lanes) + 2 for count in counts) + bool(rest)


class _Bands:
    """Equal bands of rows, from the `first`. Threads take one at a time, or share the only one."""

    def __init__(
        self, layer: Layer, patches: Array, source: str, first: int, rows: int, count: int
    ) -> None:
        channels, tall, wide, height, width = patches.shape
        (outputs, inputs), pixels, dtype = layer.weight.shape, rows * width, layer.compute
        size, down, lanes = layer.dtype.itemsize, patches.strides[-2], host().lanes(dtype)
        self.count, self.scratch_bytes = count, 0
        self.places = {name: Place(name) for name in INPUTS}
        self.places |= {
            "x": Place(source, first * down // patches.itemsize),
            "out": Place("out", first * width),
        }
        matrix = memory.padded_layout((inputs, pixels), dtype, [0, 1], lanes)
        (row, element), self.band_bytes = matrix.strides, memory.span(matrix)

        # Both nests use one buffer and its strides. The product's three axes are the copy's first
        # three, of which two run on through all the taps and all the pixels.
        b, c, r, s, y, x = _BAND, *map(Dimension, "crsyx")
        strides = 0, row, element, tall * wide * row, wide * row, width * element
        copied = memory.without_data((count, wide, width, channels, tall, rows), dtype, strides)
        image = memory.without_data(
            (count, channels, tall, wide, rows, width),
            patches.dtype,
            (rows * down, *patches.strides),
        )
        copy = Assignment(
            Access("band", (b, s, x, c, r, y)), Access("x", (b, c, r, s, y, x)), dtype
        )
        self.copy = Problem(copy, dense_storages(band=copied, x=image))
        along = Loop(x, dense_schedules.Tiler(self.copy, host()).tiles([1], lanes))
        # Rows and kernels are short, so it takes the channels to make an inner loop.
        self.copying = Schedule((Loop(b), Loop(y), along, Loop(r), Loop(s), Loop(c)))

        band = memory.without_data((count, inputs, pixels), dtype, strides[:3])
        out = memory.without_data(
            (count, outputs, pixels), layer.dtype, (pixels * size, height * width * size, size)
        )
        accesses = Access("band", (b, INPUT, TOKEN)), Access("out", (b, OUTPUT, TOKEN))
        tile = min(-(-pixels // lanes), layer.hints.tile or BAND)
        layer = replace(layer, hints=layer.hints._replace(tile=tile))
        self.product = layer.problem(*accesses, {"band": band, "out": out})

    def stages(self) -> list[Stage]:
        if self.count > 1:
            tiler = tiler_for({_BAND: 1})
            tiler.workspaces["band"] = self.band_bytes
            tiler.add(self.copy, self.copying, "a band of patches is copied")
            tiler.expand(self.product)
            stage, self.scratch_bytes = tiled_stage(tiler, self.places)
            return [stage]
        # If the weight's root runs along the channels, each thread sums over those that it copied.
        root, is_full = self.product.axes[0], self.product.sparse.format.levels[0].full
        sums = is_full and as_quotient(root)[0] == INPUT
        copy = _program(self.copy, Split(Dimension("c")), self.copying)
        product = _program(self.product, Split(root, private=True) if sums else None)
        start, itemsize = product.scratch_bytes, self.product.assignment.dtype.itemsize
        places = self.places | {"band": Place(SCRATCH, start // itemsize)}
        self.scratch_bytes = start + self.band_bytes
        return [*_stages(copy, places), *_stages(product, places)]


def _program(problem: Problem, split: Split | None, loops: Schedule | None = None) -> CpuProgram:
    """Its operands are laid out as it wants them, so it packs nothing."""
    strategy = choose(problem, host())
    if split is not None:
        loops = loops or cpu_schedules.schedule(problem, strategy.vector, split, host())
        schedule = replace(loops, windows=split.windows)
        divided = replace(strategy, schedule=schedule, split=split, reason=split.reason)
        strategy = choose(problem, host(), divided)
    return CpuProgram(problem, Given(**vars(replace(strategy, packed={}))), list(problem.types))


def _stages(program: CpuProgram, places: Mapping[str, Place]) -> list[Stage]:
    return [_moved(step.stage, places) for step in program.steps]


def _moved(stage: Stage, places: Mapping[str, Place]) -> Stage:
    """A stage for which some inputs start at these places."""
    return relocated(stage, lambda name, _: places.get(name, Place(name)))
